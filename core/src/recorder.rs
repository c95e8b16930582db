//! Latencies per operation, and the timeline of `rankwire run --trace`.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, BufRead, BufReader, Read, Write},
    time::{Duration, Instant, SystemTime},
};

use hdrhistogram::Histogram;
use parking_lot::Mutex;
use rankwire_base::{
    error::{Result, invalid},
    log,
    settings::Settings,
};

use crate::activity::Site;

/// The timeline is written out at each beat, and sooner once this much has gathered.
const WRITE_FROM: usize = 1 << 20;

/// A trace's first line, up to the nanoseconds since 1970 that its times count from. Viewers read
/// times as `f64`, in which microseconds since 1970 would round until calls overlap.
const BEFORE_ORIGIN: &str = r#"[{"ph":"M","name":"trace_origin","pid":0,"args":{"unix_nanos":"#;

fn since_epoch() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// The first line of a trace that starts now. Ranks append a newline, an event and a comma at a time.
pub fn trace_header() -> String {
    format!("{BEFORE_ORIGIN}{}}}}},", since_epoch().as_nanos())
}

/// Whether `bytes` begin as a trace does.
pub fn is_trace(bytes: &[u8]) -> bool {
    bytes.starts_with(BEFORE_ORIGIN.as_bytes())
}

/// Exists only if statistics or a trace were asked for.
pub struct Recorder {
    /// Nanoseconds, by group and operation.
    latencies: Mutex<BTreeMap<(u64, &'static str), Histogram<u64>>>,
    timeline: Option<Mutex<Timeline>>,
}

/// Events in Chrome's trace format, which Perfetto reads. All ranks append to one file.
struct Timeline {
    /// `None` after a write has failed.
    file: Option<File>,
    rank: usize,
    /// A moment, and its time in the trace.
    origin: (Instant, Duration),
    /// When each row's last event ended. Calls that overlap need different rows.
    rows: Vec<Instant>,
    pending: Vec<u8>,
}

fn quoted(text: &str) -> String {
    format!("\"{}\"", json_escape::escape_str(text))
}

impl Recorder {
    pub(crate) fn new(settings: &Settings, host: &str) -> Result<Option<Self>> {
        let timeline = settings.trace.as_ref().map(|path| {
            Timeline::open(path, settings.rank, host).map(Mutex::new).map_err(|cause| {
                invalid(format!(
                    "RANKWIRE_TRACE={path} cannot be appended to: {cause}. Unset it, and use `rankwire run --trace FILE`"
                ))
            })
        });
        let timeline = timeline.transpose()?;
        Ok((settings.stats || timeline.is_some())
            .then(|| Self { latencies: Mutex::default(), timeline }))
    }

    /// Notes a call that began at `start` and ends now.
    #[cold]
    pub(crate) fn record(&self, group: u64, operation: &'static str, site: Site, start: Instant) {
        let end = Instant::now();
        let mut latencies = self.latencies.lock();
        let histogram = latencies
            .entry((group, operation))
            .or_insert_with(|| Histogram::new(2).expect("two digits are in range"));
        // The histogram grows to hold any value.
        let _ = histogram.record((end - start).as_nanos() as u64);
        if let Some(timeline) = &self.timeline {
            timeline.lock().add(operation, site, start, end);
        }
    }

    /// The nanoseconds that each operation of a group took.
    pub fn latencies(&self, group: u64) -> Vec<(&'static str, Histogram<u64>)> {
        let latencies = self.latencies.lock();
        let of_group = latencies.range((group, "")..).take_while(|((known, _), _)| *known == group);
        of_group.map(|((_, operation), histogram)| (*operation, histogram.clone())).collect()
    }

    pub(crate) fn forget(&self, group: u64) {
        self.latencies.lock().retain(|(known, _), _| *known != group);
    }

    pub(crate) fn flush(&self) {
        self.timeline.iter().for_each(|timeline| timeline.lock().flush());
    }
}

impl Timeline {
    fn open(path: &str, rank: usize, host: &str) -> io::Result<Self> {
        let mut file = File::options().read(true).append(true).open(path)?;
        let mut header = String::new();
        BufReader::new((&file).take(256)).read_line(&mut header)?;
        let began = header
            .strip_prefix(BEFORE_ORIGIN)
            .and_then(|rest| rest.split_once('}')?.0.parse().ok())
            .map(Duration::from_nanos)
            .ok_or_else(|| io::Error::other("it is not the start of a trace"))?;
        let name = quoted(&format!("rank {rank} on {host}"));
        let event = format!(
            "\n{{\"ph\":\"M\",\"name\":\"process_name\",\"pid\":{rank},\"args\":{{\"name\":{name}}}}},"
        );
        let origin = (Instant::now(), since_epoch().saturating_sub(began));
        file.write_all(event.as_bytes())?;
        Ok(Self { file: Some(file), rank, origin, rows: Vec::new(), pending: Vec::new() })
    }

    fn add(&mut self, operation: &str, site: Site, start: Instant, end: Instant) {
        let row =
            self.rows.iter().position(|&busy_until| busy_until <= start).unwrap_or(self.rows.len());
        self.rows.resize(self.rows.len().max(row + 1), end);
        self.rows[row] = end;
        let micros =
            |span: Duration| format!("{}.{:03}", span.as_micros(), span.subsec_nanos() % 1000);
        let (at, took) = (micros(self.origin.1 + (start - self.origin.0)), micros(end - start));
        let (rank, site) = (self.rank, quoted(&site.to_string()));
        let _ = write!(
            self.pending,
            "\n{{\"ph\":\"X\",\"name\":\"{operation}\",\"pid\":{rank},\"tid\":{row},\"ts\":{at},\"dur\":{took},\"args\":{{\"site\":{site}}}}},"
        );
        if self.pending.len() >= WRITE_FROM {
            self.flush();
        }
    }

    fn flush(&mut self) {
        if let Some(Err(error)) = self.file.as_mut().map(|file| file.write_all(&self.pending)) {
            log!(
                WARN,
                "rank {} stops tracing, because it cannot write the file: {error}",
                self.rank
            );
            self.file = None;
        }
        self.pending.clear();
    }
}
