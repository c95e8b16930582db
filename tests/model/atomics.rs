//! The accesses to a window that return what an element was.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use futures_util::FutureExt;
use rankwire::{Complex, prelude::*};

use crate::harness::{assert_fails, block_until, job};

#[test]
fn a_counter_gives_each_number_once_while_its_owner_computes() {
    static DONE: AtomicUsize = AtomicUsize::new(0);
    job(4, |world| async move {
        let (epoch, mut drawn) = (world.window::<u16>(3).await?.open().await?, Vec::new());
        block_until(|| world.rank() > 0 || DONE.load(SeqCst) >= 2);
        for _ in 0..100 {
            drawn.push(epoch.fetch_add(0, 0, 1).await?);
            let mut seen = 0;
            while let before = epoch.compare_exchange(0, 1, seen, seen + 3).await?
                && before != seen
            {
                seen = before;
            }
            tokio::try_join!(epoch.accumulate(0, 2, &[1000], Sum), epoch.fetch_add(0, 2, 1))?;
        }
        DONE.fetch_add(1, SeqCst);
        let mut all = world.allgatherv(&drawn).await?.concat();
        all.sort_unstable();
        assert!(all.into_iter().eq(0..400));
        assert_fails(epoch.fetch_add(1, 3, 1).await, ErrorKind::InvalidArgument, &["out of range"]);
        assert_fails(
            epoch.compare_exchange(4, 0, 0, 1).await,
            ErrorKind::InvalidArgument,
            &["rank 4"],
        );
        let expected = if world.rank() == 0 { [400, 1200, 400_400u32 as u16] } else { [0; 3] };
        assert_eq!(epoch.close().await?.local(), expected);
        Ok(())
    });
}

#[test]
fn they_see_earlier_accesses_and_none_outlives_a_fence() {
    job(2, |world| async move {
        let (mut window, other, one) =
            (world.window::<Complex<f32>>(1).await?, 1 - world.rank(), Complex::new(1.0, -1.0));
        for _ in 0..50 {
            let epoch = window.open().await?;
            epoch.put(other, 0, &[one]).await?;
            assert_eq!(epoch.fetch_add(other, 0, one).await?, one);
            assert_eq!(epoch.compare_exchange(other, 0, one, one).await?, 2.0 * one);
            epoch.fetch_add(other, 0, one).now_or_never().transpose()?;
            window = epoch.close().await?;
            assert!([2.0 * one, 3.0 * one].contains(&window.local()[0]));
        }
        Ok(())
    });
}
