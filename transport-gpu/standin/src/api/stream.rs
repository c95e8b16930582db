//! Streams and events.

use super::{Out, put};
use crate::{
    driver::{Event, Handle, PER_THREAD_STREAM, driver, fresh_handle, wait},
    queues::StreamKind,
    status::{Error, Result, violation},
    work::Work,
};

fn create(stream: Out<Handle>, flags: u32) -> Result {
    let kind = match flags {
        0 => StreamKind::Blocking,
        1 => StreamKind::NonBlocking,
        _ => return Err(Error::INVALID_VALUE),
    };
    let mut driver = driver()?;
    let context = driver.current();
    put(stream, driver.queues.create(context, kind))
}

export! {
    fn cuStreamCreate(stream: Out<Handle>, flags: u32) {
        create(stream, flags)
    }

    fn cuStreamCreateWithPriority(stream: Out<Handle>, flags: u32, _priority: i32) {
        create(stream, flags)
    }

    fn cuCtxGetStreamPriorityRange(least: Out<i32>, greatest: Out<i32>) {
        driver()?.current();
        // Both results are optional.
        let _ = (put(least, 0), put(greatest, -5));
        Ok(())
    }

    fn cuStreamDestroy_v2(stream: Handle) {
        if stream <= PER_THREAD_STREAM {
            violation!("a default stream cannot be destroyed");
        }
        let mut driver = driver()?;
        let stream = driver.stream(stream);
        driver.queues.destroy(stream);
        Ok(())
    }

    fn cuStreamQuery(stream: Handle) {
        let mut driver = driver()?;
        let stream = driver.stream(stream);
        let end = driver.queues.end(stream);
        driver.query(end)
    }

    fn cuStreamSynchronize(stream: Handle) {
        let mut driver = driver()?;
        let stream = driver.stream(stream);
        let end = driver.queues.push(stream, Work::Order, None);
        wait(driver, end)
    }

    fn cuStreamWaitEvent(stream: Handle, event: Handle, _flags: u32) {
        let mut driver = driver()?;
        let (stream, mark) = (driver.stream(stream), driver.event(event).mark);
        driver.queues.push(stream, Work::Order, mark);
        Ok(())
    }

    fn cuEventCreate(event: Out<Handle>, _flags: u32) {
        let mut driver = driver()?;
        let (handle, context) = (fresh_handle(), driver.current());
        driver.events.insert(handle, Event { context, mark: None });
        put(event, handle)
    }

    fn cuEventRecord(event: Handle, stream: Handle) {
        let mut driver = driver()?;
        let (stream, context) = (driver.stream(stream), driver.event(event).context);
        driver.expect_current("event", context);
        driver.event(event).mark = Some(driver.queues.push(stream, Work::Order, None));
        Ok(())
    }

    fn cuEventQuery(event: Handle) {
        let mut driver = driver()?;
        driver.event(event).mark.map_or(Ok(()), |mark| driver.query(mark))
    }

    fn cuEventSynchronize(event: Handle) {
        let mut driver = driver()?;
        driver.event(event).mark.map_or(Ok(()), |mark| wait(driver, mark))
    }

    fn cuEventDestroy_v2(event: Handle) {
        let mut driver = driver()?;
        driver.event(event);
        driver.events.remove(&event);
        Ok(())
    }
}
