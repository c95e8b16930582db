//! Contexts.

use super::{Out, put};
use crate::{
    counters::count,
    driver::{CONTEXT_STACK, Handle, bound_context, driver, wait},
    settings::SETTINGS,
    status::{Error, require, violation},
};

export! {
    fn cuDevicePrimaryCtxRetain(context: Out<Handle>, device: i32) {
        let mut driver = driver()?;
        let ordinal = driver.ordinal(device)?;
        put(context, driver.contexts[ordinal].handle)?;
        driver.contexts[ordinal].retains += 1;
        Ok(())
    }

    fn cuDevicePrimaryCtxRelease_v2(device: i32) {
        let mut driver = driver()?;
        let ordinal = driver.ordinal(device)?;
        match driver.contexts[ordinal].retains {
            0 => violation!("the context of device {device} is released more often than retained"),
            1 => driver.reset(ordinal),
            _ => {}
        }
        driver.contexts[ordinal].retains -= 1;
        Ok(())
    }

    fn cuCtxGetCurrent(context: Out<Handle>) {
        let driver = driver()?;
        put(context, bound_context().map_or(0, |ordinal| driver.contexts[ordinal].handle))
    }

    fn cuCtxSetCurrent(context: Handle) {
        let driver = driver()?;
        // A caller may put back a released context that it found current.
        let ordinal = driver.contexts.iter().position(|known| known.handle == context);
        if ordinal.is_none() && context != 0 {
            violation!("{context:#x} is not a context");
        }
        CONTEXT_STACK.with(|stack| {
            stack.borrow_mut().pop();
            stack.borrow_mut().extend(ordinal);
        });
        Ok(())
    }

    fn cuCtxPushCurrent_v2(context: Handle) {
        let ordinal = driver()?.context(context);
        CONTEXT_STACK.with(|stack| stack.borrow_mut().push(ordinal));
        Ok(())
    }

    fn cuCtxPopCurrent_v2(context: Out<Handle>) {
        let driver = driver()?;
        let Some(ordinal) = CONTEXT_STACK.with(|stack| stack.borrow_mut().pop()) else {
            violation!("this thread has no current context")
        };
        // The result is optional.
        put(context, driver.contexts[ordinal].handle).or(Ok(()))
    }

    fn cuCtxGetDevice(device: Out<i32>) {
        drop(driver()?);
        put(device, bound_context().ok_or(Error::INVALID_CONTEXT)? as i32)
    }

    fn cuCtxEnablePeerAccess(peer: Handle, flags: u32) {
        let mut driver = driver()?;
        let (current, peer) = (driver.current(), driver.context(peer));
        require(flags == 0, Error::INVALID_VALUE)?;
        require(peer != current && SETTINGS.peer_access, Error::PEER_ACCESS_UNSUPPORTED)?;
        let peers = &mut driver.contexts[current].peers;
        require(!peers.contains(&peer), Error::PEER_ACCESS_ALREADY_ENABLED)?;
        peers.push(peer);
        Ok(())
    }

    fn cuCtxSynchronize() {
        count(|counters| {
            if counters.context_syncs == SETTINGS.max_context_syncs {
                violation!("synchronising a whole device is forbidden");
            }
            counters.context_syncs += 1;
        });
        let marks: Vec<_> = {
            let driver = driver()?;
            driver.queues.of(driver.current()).map(|stream| driver.queues.end(stream)).collect()
        };
        marks.into_iter().try_for_each(|mark| wait(driver()?, mark))
    }
}
