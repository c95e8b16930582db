//! A message arrives as the type that it was sent as, or not at all.

use serde::{Deserialize, Serialize};

use crate::harness::*;

on_every_transport! {
    another_element_type_is_a_mismatch: Job::of(2);
    reordered_fields_arrive_by_name: Job::of(2);
    a_renamed_field_is_a_mismatch_that_names_it: Job::of(2);
    separate_definitions_of_one_structure_match: Job::of(2);
    serde_attributes_and_bytes_arrive_equal: Job::of(2);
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
point!(renamed { east, south });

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

async fn reordered_fields_arrive_by_name(world: Comm) -> Result<()> {
    if world.rank() == 0 {
        return send_point(&world).await;
    }
    let point = world.channel::<reordered::Point>("points")?.1.recv_from(0).await?;
    assert_eq!((point.east, point.north), (1, 2));
    Ok(())
}

async fn a_renamed_field_is_a_mismatch_that_names_it(world: Comm) -> Result<()> {
    if world.rank() == 0 {
        let sent = send_point(&world).await;
        // A sender that is still waiting for credit may hear of the mismatch too.
        assert!(sent.as_ref().err().is_none_or(|error| error.kind() == ErrorKind::Mismatch));
        return world.barrier().await;
    }
    let (_, rx) = world.channel::<renamed::Point>("points")?;
    let error = assert_fails(rx.recv().await, ErrorKind::Mismatch, Some(0));
    assert_says(&error, &["points", "`south`"]);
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

async fn serde_attributes_and_bytes_arrive_equal(world: Comm) -> Result<()> {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    #[serde(tag = "kind")]
    enum Report {
        Step {
            #[serde(skip_serializing_if = "Option::is_none")]
            note: Option<String>,
            values: Vec<f32>,
        },
        Other(serde_json::Value),
    }
    let peer = 1 - world.rank();
    let (tx, rx) = world.channel::<Report>("reports")?;
    for report in [
        Report::Step { note: Some("first".into()), values: vec![] },
        Report::Step { note: None, values: vec![0.5; 100_000] },
        Report::Other(serde_json::json!({ "loss": [1, 0.5, null] })),
    ] {
        assert_eq!(tokio::try_join!(tx.send(peer, &report), rx.recv_from(peer))?.1, report);
    }
    let (tx, rx) = world.channel::<[u8]>("bytes")?;
    let sending = tx.start_send(peer, bytes::Bytes::from(pattern(MIB, world.rank())));
    let mut room = bytes::BytesMut::zeroed(MIB);
    assert_eq!(rx.recv_into(peer, &mut room).await?, MIB);
    assert_pattern(&room, MIB, peer);
    sending.await.map(drop)
}
