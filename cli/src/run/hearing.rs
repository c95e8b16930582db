//! Reads what one agent says, on a thread of its own.

use std::io::{self, BufRead, BufReader, Read};
use std::thread;

use tokio::sync::mpsc::UnboundedSender;

use super::protocol::{Event, GREETING, VERSION};
use super::{link, ssh};

/// A shell that prints more than this before the agent starts is not going to stop.
const MOST_CHATTER: u64 = 1 << 20;
const SHOWN_CHATTER: usize = 100;

/// What the launcher learns of an agent.
pub enum News {
    /// The agent runs. The shell that started it has printed this before, if it is not empty.
    Greeted {
        chatter: String,
    },
    Event(Event),
    /// The last news. It has a reason if the stream held something other than the protocol.
    Ended(Option<String>),
}

/// `index` stands for the agent in `news`, and `size` is the job's.
pub fn start(
    from: impl Read + Send + 'static,
    index: usize,
    size: usize,
    news: UnboundedSender<(usize, News)>,
) -> io::Result<()> {
    let hear = move || {
        let mut from = BufReader::new(from);
        let tell = |heard| drop(news.send((index, heard)));
        tell(News::Ended(follow(&mut from, size, &tell).err()));
        // An agent that cannot write would not get to clean up.
        let _ = io::copy(&mut from, &mut io::sink());
    };
    thread::Builder::new().spawn(hear).map(drop)
}

fn follow(from: &mut impl BufRead, size: usize, tell: &impl Fn(News)) -> Result<(), String> {
    let Some(chatter) = await_greeting(from)? else { return Ok(()) };
    tell(News::Greeted { chatter });
    loop {
        match link::read::<Event>(from) {
            // Something that the shell has left running may hold the stream open.
            Some(Event::Finished) => return Ok(()),
            Some(event) if event.rank().is_none_or(|rank| rank < size) => tell(News::Event(event)),
            None if from.fill_buf().is_ok_and(<[u8]>::is_empty) => return Ok(()),
            _ => {
                return Err("something other than rankwire writes to the connection. \
                    Check what the shell's start-up files leave running there"
                    .into());
            }
        }
    }
}

/// Returns the start of what came before the greeting, or `None` if the stream ends first.
fn await_greeting(from: &mut impl BufRead) -> Result<Option<String>, String> {
    let (mut from, mut text) = (from.take(MOST_CHATTER), Vec::new());
    let shown = |bytes: &[u8]| ssh::one_line(bytes).chars().take(SHOWN_CHATTER).collect::<String>();
    loop {
        let start = text.len();
        if from.read_until(b'\n', &mut text).unwrap_or(0) == 0 {
            if from.limit() > 0 {
                return Ok(None);
            }
            return Err(format!(
                "its shell prints without end, starting with `{}`. Have its start-up files print only in interactive shells",
                shown(&text)
            ));
        }
        match text[start..].strip_prefix(GREETING.as_bytes()).map(shown) {
            Some(version) if version == VERSION => return Ok(Some(shown(&text[..start]))),
            Some(version) => {
                return Err(format!(
                    "its rankwire has version {version}, and this one {VERSION}. Install the same there, or name it with --remote-rankwire"
                ));
            }
            None => {}
        }
    }
}
