//! Channel frames that no receive took straight from the link.

use std::io;

use rankwire_transport_api::frame::{Header, Kind};

use super::{
    Matching,
    message::{Message, RemoteRange, Stage},
    queues::{Answer, Queues, Reply},
};
use crate::protocol::{Control, malformed};

fn length_of(header: Header) -> io::Result<usize> {
    isize::try_from(header.value)
        .map(isize::cast_unsigned)
        .map_err(|_| malformed("a message of impossible length"))
}

impl Matching {
    /// Returns whether the channel has a receiver, or may yet get one.
    fn enqueue(&mut self, header: Header, mut message: Message) -> io::Result<bool> {
        let found = self.find(header.context).filter(|(it, _)| it.receiving.signature.is_some());
        let Some((queues, out)) = found else { return Ok(false) };
        let messages = &mut queues.receiving.messages;
        if messages.last() >= Some(header.sequence()) {
            return Err(malformed("a message out of order"));
        }
        messages.try_reserve()?;
        if message.is_flowing() {
            message.share = queues.channel.share(message.len);
        }
        messages.push(header.sequence(), message);
        queues.wake_receiver(out);
        Ok(true)
    }

    /// Queues the message that an `Eager` frame starts. Returns whether the frame is new.
    pub fn begin(&mut self, header: Header) -> io::Result<bool> {
        if self.last_begun.replace(header.sequence()) == Some(header.sequence()) {
            return Ok(false);
        }
        let len = length_of(header)?;
        if !self.account.redeem(len) {
            return Err(malformed("a message for which it had no credit"));
        }
        if self.enqueue(header, Message::new(len, Stage::Flowing))? {
            self.budget.charge(len);
        }
        self.top_up();
        Ok(true)
    }

    /// Wakes whoever waits for a message that has grown.
    pub fn after_payload(&mut self, context: u64, sequence: u64) {
        let Some((queues, out)) = self.find(context) else { return };
        if queues.channel.label.is_mailbox()
            && let Some(request) = queues.receiving.messages.get(sequence)
            && let Some(tag @ 1..) = request.tag()
        {
            request.call = tag;
            queues.receiving.calls.insert(tag, sequence);
        }
        if !queues.channel.label.is_replies() {
            return queues.wake_receiver(out);
        }
        if queues.receiving.messages.get(sequence).is_some_and(|it| it.is_complete())
            && let Some(mut reply) = self.remove(context, sequence)
            && let (Some(tag), Some((queues, out))) = (reply.tag(), self.find(context))
        {
            queues.settle_reply(tag, Reply::Arrived(reply), out);
        }
    }

    /// Takes in a frame that carries none of a message's bytes.
    pub fn on_notice(&mut self, kind: Kind, header: Header, payload: &[u8]) -> io::Result<()> {
        let (context, sequence) = (header.context, header.sequence());
        match kind {
            Kind::Credit => self.account.earn(header.value as usize),
            Kind::RequestToSend => self.on_request(header, payload)?,
            Kind::ClearToSend => self.on_answer(header, Answer::ClearToSend),
            Kind::Read => self.on_answer(header, Answer::Read(header.value as usize)),
            Kind::Aborted => self.on_answer(header, Answer::Needs(header.value == 1)),
            Kind::NextPart | Kind::Confirm => {
                let Some(message) = self.message(context, sequence) else { return Ok(()) };
                match message.stage {
                    Stage::Read(end) if kind == Kind::NextPart => {
                        message.stage =
                            Stage::Requested(RemoteRange::decode(payload, end, message.len)?);
                        self.add_request(context, sequence);
                    }
                    Stage::Read(end) if end == message.len => {
                        (message.stage, message.arrived) = (Stage::Flowing, end);
                        message.sums = bytemuck::pod_collect_to_vec(payload);
                    }
                    _ => {}
                }
                self.after_payload(context, sequence);
            }
            Kind::Abort => {
                let is_needed = self.remove(context, sequence).is_some_and(|it| it.is_claimed);
                if header.value == 1 {
                    self.out.notify(Kind::Aborted, context, sequence, is_needed.into());
                }
            }
            _ => return Err(malformed("a frame out of place")),
        }
        Ok(())
    }

    fn on_request(&mut self, header: Header, payload: &[u8]) -> io::Result<()> {
        let len = length_of(header)?;
        let stage = Stage::Requested(RemoteRange::decode(payload, 0, len)?);
        if self.enqueue(header, Message::new(len, stage))? {
            // A reply was asked for, so it is let in even beyond the buffer.
            match self.queues.get(&header.context).is_some_and(|it| it.channel.label.is_replies()) {
                true => self.clear_to_send(header.context, header.sequence()),
                false => self.add_request(header.context, header.sequence()),
            }
        }
        self.top_up();
        Ok(())
    }

    fn on_answer(&mut self, header: Header, answer: Answer) {
        if let Some((queues, out)) = self.find(header.context)
            && queues.sending.in_flight == Some(header.sequence())
        {
            queues.sending.answer = Some(answer);
            queues.wake_sender(out);
        }
    }

    /// Whether the `End` of replies, or a mailbox's `Reject`, is older than the answer to the last `Open`.
    pub fn is_of_earlier_actor(&self, context: u64, control: &Control) -> bool {
        let mailbox = match control {
            Control::End { .. } => self.queues.get(&context).and_then(|it| it.channel.partner),
            _ => Some(context),
        };
        mailbox.and_then(|it| self.queues.get(&it)).is_some_and(|it| it.sending.awaits_answer)
    }

    /// Takes a request out of a mailbox. Returns whether it was still waiting there.
    pub fn withdraw(&mut self, context: u64, tag: u64) -> bool {
        let found = self.queues.get_mut(&context).and_then(|Queues { receiving, .. }| {
            let sequence = *receiving.calls.get(&tag)?;
            (!receiving.messages.get(sequence)?.is_claimed).then_some(sequence)
        });
        found.and_then(|sequence| self.remove(context, sequence)).is_some()
    }
}
