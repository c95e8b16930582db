//! Puts and gets in place.

use std::{future::poll_fn, mem, sync::Arc, task::Poll, time::Duration};

use rankwire_transport_api::{
    link::Link,
    remote::{Exposed, RemoteKey, RemoteMemory, WindowMemory},
    span::Span,
};
use rustix::mm::{self, MapFlags, ProtFlags};

use crate::{ends::*, guest::Guest};

const LEN: usize = 3 * MIB;

/// An address. The mapping is never given back.
struct Memory(usize);

impl WindowMemory for Memory {
    fn start(&self) -> *mut u8 {
        self.0 as *mut u8
    }

    fn size(&self) -> usize {
        LEN
    }
}

fn memory() -> Arc<dyn WindowMemory> {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the kernel picks an unused address.
    let start = unsafe { mm::mmap_anonymous(std::ptr::null_mut(), LEN, access, MapFlags::PRIVATE) };
    Arc::new(Memory(start.unwrap() as usize))
}

fn contents(memory: &Arc<dyn WindowMemory>) -> Vec<u8> {
    // SAFETY: the range is mapped, and has no references.
    unsafe { Span::from_raw(memory.start(), LEN) }.to_vec()
}

fn attach(links: &mut [Box<dyn Link>; 2], memory: &Arc<dyn WindowMemory>) -> Box<dyn RemoteMemory> {
    let key = links[1].expose(Exposed::Window(memory)).unwrap();
    links[0].open(&key, LEN).unwrap()
}

/// Ends once the link has let go of the memory.
async fn withdraw(links: &mut [Box<dyn Link>; 2], memory: &Arc<dyn WindowMemory>, key: RemoteKey) {
    links[1].revoke(&key);
    let freed = async {
        while Arc::strong_count(memory) > 1 {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    tokio::select! {
        () = freed => {}
        never = serve(links) => never,
    }
}

async fn poll_once(future: &mut (impl Future + Unpin)) {
    poll_fn(|context| Poll::Ready(_ = std::pin::Pin::new(&mut *future).poll(context))).await;
}

#[test]
#[ignore = "needs tests/softroce-vm"]
fn the_target_plays_no_part() {
    let _guest = Guest::enter();
    run(async {
        let (mut links, memory, mut expected) =
            (fresh_link(TWO_RAILS).await, memory(), vec![0; LEN]);
        let window = attach(&mut links, &memory);
        for len in [LEN - 9, 0, 1, 4097, 128 * KIB + 1] {
            let (bytes, offset) = (noise(len, len as u64), LEN - len - 3);
            expected[offset..][..len].copy_from_slice(&bytes);
            window.put(offset, &bytes).await.unwrap();
            assert!(contents(&memory) == expected);
            let mut seen = vec![0; len + 5];
            window.get(offset - 2, &mut seen).await.unwrap();
            assert!(seen == expected[offset - 2..]);
        }
    });
}

#[test]
#[ignore = "needs tests/softroce-vm"]
fn a_get_that_is_not_polled_holds_nobody_up() {
    let _guest = Guest::enter();
    run(async {
        let (mut links, memory, bytes) = (fresh_link(ONE_RAIL).await, memory(), noise(LEN, 1));
        let window = attach(&mut links, &memory);
        window.put(0, &bytes).await.unwrap();
        let [mut forgotten, mut late, mut prompt] = [0; 3].map(|_| vec![0; LEN]);
        let mut get = window.get(0, &mut forgotten);
        poll_once(&mut get).await;
        mem::forget(get);
        forgotten.fill(7);
        let _ = tokio::time::timeout(Duration::from_secs(1), serve::<()>(&mut links)).await;
        window.get(0, &mut prompt).await.unwrap();
        let mut get = window.get(0, &mut late);
        poll_once(&mut get).await;
        window.get(0, &mut prompt).await.unwrap();
        get.await.unwrap();
        assert!(prompt == bytes && late == bytes && forgotten.iter().all(|&byte| byte == 7));
    });
}

#[test]
#[ignore = "needs tests/softroce-vm"]
fn a_put_moves_to_the_other_port_and_fails_with_the_last() {
    let mut guest = Guest::enter();
    run(async {
        let (mut links, memory, bytes) = (fresh_link(TWO_RAILS).await, memory(), noise(LEN, 1));
        let window = attach(&mut links, &memory);
        for (port, works) in [(0, true), (2, false)] {
            guest.unplug(port);
            let outcome = tokio::select! {
                outcome = window.put(0, &bytes) => outcome,
                never = serve(&mut links[1..]) => never,
            };
            assert_eq!(outcome.is_ok(), works);
            assert!(contents(&memory) == bytes);
        }
    });
}

#[test]
#[ignore = "needs tests/softroce-vm"]
fn withdrawing_during_a_put_frees_the_memory_and_breaks_no_rail() {
    let _guest = Guest::enter();
    run(async {
        let (mut links, memory, bytes) = (fresh_link(ONE_RAIL).await, memory(), noise(LEN, 1));
        let key = links[1].expose(Exposed::Window(&memory)).unwrap();
        let window = links[0].open(&key, LEN).unwrap();
        let mut put = window.put(0, &bytes);
        poll_once(&mut put).await;
        withdraw(&mut links, &memory, key).await;
        assert!(put.await.unwrap_err().to_string().contains("withdrawn"));
        exchange(&mut links, [&[&bytes], &[&[1]]], |_| {}).await;
        assert_eq!(links[0].rails(), ["rxe0:1"]);
    });
}

#[test]
#[ignore = "needs tests/softroce-vm"]
fn a_key_that_its_withdrawal_has_overtaken_is_refused() {
    let _guest = Guest::enter();
    run(async {
        let (mut links, memory) = (fresh_link(ONE_RAIL).await, memory());
        let key = links[1].expose(Exposed::Window(&memory)).unwrap();
        withdraw(&mut links, &memory, key).await;
        assert!(links[0].open(&key, LEN).err().unwrap().to_string().contains("withdrawn"));
    });
}

#[test]
#[ignore = "needs tests/softroce-vm"]
fn an_access_that_is_denied_breaks_one_rail_only() {
    let _guest = Guest::enter();
    run(async {
        let (mut links, memory) = (fresh_link(TWO_RAILS).await, memory());
        // These leave work behind that asks for no completion.
        exchange(&mut links, [&[&[1], &[2]], &[]], |_| {}).await;
        let window = attach(&mut links, &memory);
        tokio::select! {
            outcome = window.put(LEN, &[7]) => assert!(outcome.is_err()),
            never = serve(&mut links) => never,
        }
        exchange(&mut links, [&[&[3]], &[&[4]]], |_| {}).await;
        assert_eq!(links[0].rails().iter().filter(|rail| rail.starts_with("rxe")).count(), 1);
    });
}
