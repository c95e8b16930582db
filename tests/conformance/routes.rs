//! What `route` tells of a pair's negotiation, and when a job warns of a fall-back.

use std::{env, io, sync::Arc};

use rankwire::{
    Route,
    internals::{built_in_transports, transport_to, with_transports},
};
use rankwire_transport_api::{
    BoxFuture,
    link::{self, Link, Pair, Setup},
};

use crate::harness::*;

const WARNING: &str = "fall back to";

/// A transport faster than all others, which is TCP on the hosts that have its hardware.
struct Express {
    has_hardware: bool,
}

struct ExpressSetup {
    has_hardware: bool,
    tcp: Box<dyn Setup>,
}

impl link::Transport for Express {
    fn name(&self) -> &'static str {
        "express"
    }

    fn cost_nanos(&self) -> u32 {
        1
    }

    fn setup(&self, pair: &Pair) -> Box<dyn Setup> {
        let tcp = built_in_transports().into_iter().find(|transport| transport.name() == "tcp");
        Box::new(ExpressSetup { has_hardware: self.has_hardware, tcp: tcp.unwrap().setup(pair) })
    }
}

impl Setup for ExpressSetup {
    fn turns(&self) -> usize {
        2 + self.tcp.turns()
    }

    fn turn(&mut self, turn: usize, heard: Vec<u8>) -> BoxFuture<'_, io::Result<Vec<u8>>> {
        Box::pin(async move {
            match turn.checked_sub(2) {
                Some(turn) => self.tcp.turn(turn, heard).await,
                None if self.has_hardware => Ok(Vec::new()),
                None => Err(io::Error::new(io::ErrorKind::Unsupported, "no card was found")),
            }
        })
    }

    fn finish(
        self: Box<Self>,
        socket: rankwire_transport_api::stream::Stream,
    ) -> io::Result<Box<dyn Link>> {
        self.tcp.finish(socket)
    }
}

/// Joins, and returns the route to each rank. `EXPRESS` says what this one has of [`Express`].
async fn all_routes() -> Result<(usize, Vec<Route>)> {
    let builder = with_transports(rankwire::builder(), || {
        let mut transports = built_in_transports();
        if let Ok(has @ ("card" | "no card")) = env::var("EXPRESS").as_deref() {
            transports.push(Arc::new(Express { has_hardware: has == "card" }));
        }
        transports
    });
    let (world, mut routes) = (builder.init().await?, Vec::new());
    for peer in 0..world.size() {
        routes.push(world.route(peer).await?);
    }
    world.barrier().await?;
    world.close().await?;
    Ok((world.rank(), routes))
}

/// Runs one rank with each value of `name`, and returns all that they print.
fn output_with(name: &str, values: &[&str]) -> String {
    let mut job = Processes::of(values.len());
    for (rank, value) in values.iter().enumerate() {
        job.start(rank, &[(name, value)]);
    }
    job.expect_success(0..values.len());
    (0..values.len()).map(|process| job.output(process)).collect()
}

#[track_caller]
fn reason<'a>(route: &'a Route, transport: &str) -> &'a str {
    let found = route.rejected().iter().find(|rejection| rejection.transport() == transport);
    found.unwrap_or_else(|| panic!("{transport} is missing from: {route}")).reason()
}

#[test]
fn a_route_connects_alone_and_outlives_a_peer_that_leaves() {
    as_rank(async {
        let world = rankwire::init().await?;
        if world.rank() == 0 {
            assert_eq!(transport_to(&world, 2), None);
            let route = world.route(2).await?;
            assert_eq!((route.to_string().as_str(), route.is_fallback()), ("shm", false));
            assert_eq!(world.route(0).await?.transport(), "self");
            assert_fails(world.route(4).await, ErrorKind::InvalidArgument, None);
            mark("routed");
            await_mark("ended-2");
            assert_eq!(world.route(2).await?, route);
            world.close().await?;
            assert_fails(world.route(2).await, ErrorKind::Closed, None);
        }
        await_mark("routed");
        world.close().await
    });
    output_with("RANKWIRE_TRANSPORTS", &[""; 4]);
}

#[test]
fn a_route_to_a_dead_rank_names_it() {
    as_rank(async {
        let world = rankwire::init().await?;
        if world.rank() == 1 {
            die();
        }
        await_mark("ended-1");
        assert_fails(world.route(1).await, ErrorKind::PeerLost, Some(1));
        Ok(())
    });
    let mut job = Processes::of(2);
    let ranks = [0, 1].map(|rank| job.start(rank, &[]));
    job.expect(ranks.into_iter().zip([Ending::SUCCESS, Ending::KILLED]));
}

#[test]
fn what_the_settings_rule_out_is_explained_and_no_fallback() {
    as_rank(async {
        let (rank, routes) = all_routes().await?;
        let route = &routes[1 - rank];
        assert_eq!((route.transport(), route.is_fallback()), ("tcp", false));
        assert_eq!(reason(route, "shm"), "rank 1 has RANKWIRE_TRANSPORTS=tcp");
        Ok(())
    });
    assert!(!output_with("RANKWIRE_TRANSPORTS", &["", "tcp"]).contains(WARNING));
}

#[test]
fn hardware_that_no_host_has_is_no_fallback() {
    as_rank(async {
        let (rank, routes) = all_routes().await?;
        let route = &routes[1 - rank];
        assert_eq!((route.transport(), route.is_fallback()), ("shm", false));
        assert_eq!(reason(route, "express"), "neither end has it: no card was found");
        Ok(())
    });
    assert!(!output_with("EXPRESS", &["no card"; 2]).contains(WARNING));
}

#[test]
fn a_fast_transport_on_only_some_hosts_serves_those_and_the_job_warns_once() {
    const HAS: [&str; 6] = ["no card", "card", "no card", "card", "no build", "card"];
    as_rank(async {
        let (rank, routes) = all_routes().await?;
        for (peer, route) in routes.iter().enumerate().filter(|(peer, _)| *peer != rank) {
            let whose = |has| if HAS[rank] == has { rank } else { peer };
            let (transport, is_fallback, why) = match [HAS[rank], HAS[peer]] {
                ["card", "card"] => ("express", false, None),
                ["no card", "no card"] => ("shm", false, Some("neither end".into())),
                ["no build", _] | [_, "no build"] => {
                    ("shm", true, Some(format!("rank {} was built without", whose("no build"))))
                }
                _ => ("shm", true, Some(format!("failed for rank {}", whose("no card")))),
            };
            assert_eq!((route.transport(), route.is_fallback()), (transport, is_fallback));
            why.into_iter().for_each(|why| assert_says(&reason(route, "express"), &[&why]));
        }
        Ok(())
    });
    let output = output_with("EXPRESS", &HAS);
    assert_eq!(output.matches(WARNING).count(), 1, "{output}");
    assert_says(&output, &["fall back to shm: not express, because"]);
}
