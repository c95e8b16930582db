//! A message arrives as the type that it was sent as, or not at all.

use serde::{Deserialize, Serialize};

use crate::harness::*;

on_every_transport! {
    another_element_type_is_a_mismatch: Job::of(2);
    reordered_fields_are_a_mismatch: Job::of(2);
    separate_definitions_of_one_structure_match: Job::of(2);
    what_bincode_cannot_carry_is_refused: Job::of(2);
}

macro_rules! point {
    ($module:ident { $($field:ident),* }) => {
        mod $module {
            #[derive(serde::Serialize, serde::Deserialize)]
            pub struct Point { $(pub $field: u32),* }
        }
    };
}
point!(original { east, north });
point!(copied { east, north });
point!(reordered { north, east });

async fn another_element_type_is_a_mismatch(world: Comm) -> Result<()> {
    for len in [1, MIB] {
        if world.rank() == 0 {
            let sent = world.channel::<[f32]>("typed")?.0.send(1, &vec![1.0; len]).await;
            // A sender that is still waiting may hear of the mismatch too.
            assert!(sent.as_ref().err().is_none_or(|error| error.kind() == ErrorKind::Mismatch));
            world.barrier().await?;
        } else {
            let (_, rx) = world.channel::<[i32]>("typed")?;
            let error = assert_fails(rx.recv_from(0).await, ErrorKind::Mismatch, Some(0));
            assert_says(&error, &["f32", "i32"]);
            world.barrier().await?;
        }
    }
    Ok(())
}

async fn send_point(world: &Comm) -> Result<()> {
    world
        .channel::<original::Point>("points")?
        .0
        .send(1, &original::Point { east: 1, north: 2 })
        .await
}

async fn reordered_fields_are_a_mismatch(world: Comm) -> Result<()> {
    if world.rank() == 0 {
        let sent = send_point(&world).await;
        // A sender that is still waiting for credit may hear of the mismatch too.
        assert!(sent.as_ref().err().is_none_or(|error| error.kind() == ErrorKind::Mismatch));
        return world.barrier().await;
    }
    let (_, rx) = world.channel::<reordered::Point>("points")?;
    let error = assert_fails(rx.recv().await, ErrorKind::Mismatch, Some(0));
    assert_says(&error, &["{ east", "{ north"]);
    world.barrier().await
}

async fn separate_definitions_of_one_structure_match(world: Comm) -> Result<()> {
    if world.rank() == 0 {
        return send_point(&world).await;
    }
    let point = world.channel::<copied::Point>("points")?.1.recv_from(0).await?;
    assert_eq!((point.east, point.north), (1, 2));
    Ok(())
}

async fn what_bincode_cannot_carry_is_refused(world: Comm) -> Result<()> {
    #[derive(Serialize, Deserialize)]
    struct Sparse {
        #[serde(skip_serializing_if = "Option::is_none")]
        note: Option<u8>,
        count: u8,
    }
    #[derive(Serialize, Deserialize)]
    #[serde(untagged)]
    enum Untagged {
        Number(u32),
        Text(String),
    }
    let peer = 1 - world.rank();
    let sparse = Sparse { note: None, count: 1 };
    let skipping = async { world.channel::<Sparse>("skipped")?.0.send(peer, &sparse).await };
    assert_fails(skipping.await, ErrorKind::InvalidArgument, None);
    let untagged =
        async { world.channel::<Untagged>("untagged")?.0.send(peer, &Untagged::Number(1)).await };
    assert_fails(untagged.await, ErrorKind::InvalidArgument, None);
    Ok(())
}
