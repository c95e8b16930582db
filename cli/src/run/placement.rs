//! The options that say where ranks go: `--bind`, `--map-by` and their like.

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use super::binding::{Bind, Binding};
use super::hosts::{MAX_RANKS, Sharing};
use crate::run::topology::{Level, Topology};

const LEVELS: &str = "hwthread, core, l1cache, l2cache, l3cache, cache, numa or socket";

/// How a host's cores are divided.
#[derive(clap::Args)]
#[command(next_help_heading = "Placement")]
#[group(skip)]
pub struct Cores {
    /// What each rank is confined to: cores (an equal share), none, hwthread, core, l1cache, l2cache, l3cache, cache, numa or socket
    #[arg(long, visible_alias = "bind-to", value_name = "WHAT", default_value = "cores", value_parser = parse_bind)]
    bind: (Bind, bool),

    /// Give each rank this many cores, for its threads
    #[arg(long, aliases = ["cpus-per-rank", "cpus-per-proc"], value_name = "N", value_parser = parse_count)]
    cores_per_rank: Option<usize>,
}

/// That, and how ranks are shared out.
#[derive(clap::Args)]
#[command(next_help_heading = "Placement")]
#[group(skip)]
pub struct Placement {
    #[command(flatten)]
    cores: Cores,

    /// Deal ranks out by slot, node, core, numa, socket and so on, or as ppr:N:WHAT; :PE=N may follow
    #[arg(long, value_name = "WHAT", value_parser = parse_map)]
    map_by: Option<Map>,

    /// Start this many ranks on each host
    #[arg(short = 'N', long, aliases = ["npernode", "perhost"], value_name = "N", value_parser = parse_count)]
    ppn: Option<usize>,

    /// Allow more ranks than slots, and than the cores that they ask for
    #[arg(long)]
    oversubscribe: bool,
}

#[derive(Clone, Default)]
struct Map {
    by_node: bool,
    level: Option<Level>,
    per_object: Option<usize>,
    cores_per_rank: Option<usize>,
    oversubscribes: bool,
}

impl Cores {
    pub fn binding(&self) -> Result<Binding> {
        let (bind, may_overload) = self.bind;
        check(Binding {
            bind,
            may_overload,
            cores_per_rank: self.cores_per_rank,
            ..Binding::default()
        })
    }
}

fn check(binding: Binding) -> Result<Binding> {
    ensure!(
        binding.bind != Bind::None || binding.cores_per_rank.is_none(),
        "ranks that are not bound have no cores of their own: leave out `--bind none`, or the cores per rank"
    );
    Ok(binding)
}

impl Placement {
    pub fn resolve(&self) -> Result<(Sharing, Binding)> {
        let (map, mut binding) = (self.map_by.clone().unwrap_or_default(), self.cores.binding()?);
        let objects = match map.level.filter(|_| map.per_object.is_some()) {
            Some(level) => {
                Topology::usable().context("cannot find the usable cores")?.split(level).len()
            }
            None => 1,
        };
        let agreed = |one: Option<usize>, other: Option<usize>, flag| {
            ensure!(
                one.zip(other).is_none_or(|(one, other)| one == other),
                "{flag} and --map-by disagree: give only one"
            );
            Ok(one.or(other))
        };
        let per_host = agreed(self.ppn, map.per_object.map(|count| count * objects), "--ppn")?;
        let oversubscribes = self.oversubscribe || map.oversubscribes;
        binding.cores_per_rank =
            agreed(binding.cores_per_rank, map.cores_per_rank, "--cores-per-rank")?;
        binding.may_overload |= oversubscribes;
        (binding.map, binding.per_object) =
            (map.level, map.per_object.map(|count| (count, objects)));
        Ok((Sharing { per_host, by_node: map.by_node, oversubscribes }, check(binding)?))
    }
}

fn parse_count(text: &str) -> Result<usize, String> {
    let count = text.parse().ok().filter(|count| (1..=MAX_RANKS).contains(count));
    count.ok_or_else(|| format!("give a number from 1 to {MAX_RANKS}"))
}

fn unknown_qualifier(qualifier: &str, known: &str) -> String {
    format!("rankwire has no qualifier `{qualifier}` here, only {known}")
}

/// Also returns whether ranks may share a core.
fn parse_bind(text: &str) -> Result<(Bind, bool), String> {
    let text = text.to_ascii_lowercase();
    let mut parts = text.split([':', ',']);
    let bind = match parts.next().unwrap_or_default() {
        "cores" => Bind::Cores,
        "none" => Bind::None,
        level => Bind::To(
            Level::from_str(level, true).map_err(|_| format!("give cores, none, {LEVELS}"))?,
        ),
    };
    parts.try_fold((bind, false), |(bind, may_overload), qualifier| match qualifier {
        "overload-allowed" | "overload" => Ok((bind, true)),
        "if-supported" => Ok((bind, may_overload)),
        _ => Err(unknown_qualifier(qualifier, "overload-allowed and if-supported")),
    })
}

fn parse_map(text: &str) -> Result<Map, String> {
    let (text, mut map) = (text.to_ascii_lowercase(), Map::default());
    let mut parts = text.split([':', ',']).peekable();
    if parts.next_if_eq(&"ppr").is_some() {
        map.per_object = Some(parse_count(parts.next().unwrap_or_default())?);
    }
    match parts.next().unwrap_or_default() {
        "" | "slot" if map.per_object.is_none() => {}
        "node" => map.by_node = map.per_object.is_none(),
        level => {
            let refusal = |_| format!("give slot, node, {LEVELS}, or a form such as ppr:2:socket");
            map.level = Some(Level::from_str(level, true).map_err(refusal)?);
        }
    }
    for qualifier in parts {
        match (qualifier, qualifier.strip_prefix("pe=")) {
            (_, Some(count)) => map.cores_per_rank = Some(parse_count(count)?),
            ("oversubscribe", _) => map.oversubscribes = true,
            ("nooversubscribe", _) => {}
            _ => {
                return Err(unknown_qualifier(
                    qualifier,
                    "PE=N, OVERSUBSCRIBE and NOOVERSUBSCRIBE",
                ));
            }
        }
    }
    Ok(map)
}
