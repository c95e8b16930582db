//! `rankwire doctor --gpu`: proves this build's GPU transport on this host's devices.

use std::{
    env,
    process::{Command, ExitCode, Stdio},
    thread,
    time::Instant,
};

use anyhow::{Context, Result, ensure};
use rankwire::cuda;

use crate::output::print;
use rankwire_cli::gpu_checks::rig::Rig;

/// The hidden subcommand that the ranks run.
pub const SUBCOMMAND: &str = "gpu-rank";
const SURVIVED: &str = "a rank killed during its copies";
/// Past the length at which a collective's ring wraps round.
const LONGEST: usize = 18 << 20;
/// Likewise, where the ring takes smaller chunks.
const LONGEST_STAGED: usize = 1_500_001;

/// The jobs that make up the checks.
#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Round {
    Default,
    Staged,
    Verified,
    Killed,
    KilledEnqueued,
}

/// Runs each round as a job of `ranks` on this host.
pub fn main(ranks: usize) -> Result<ExitCode> {
    ensure!(ranks >= 2, "the GPU checks need at least 2 ranks: raise -n");
    let (devices, program) = (cuda::device_count()?, env::current_exe()?);
    let name = cuda::context(0)?.name()?;
    let used = devices.min(ranks);
    print(|out| {
        writeln!(out, "{ranks} ranks on {used} of {devices} devices. The first is {name}.")
    })?;
    let mut passed = true;
    for (round, title, setting) in [
        ("default", "With the settings in force", None),
        ("staged", "Staged through the host", Some(("RANKWIRE_TRANSPORTS", "shm,tcp"))),
        ("verified", "With checksums", Some(("RANKWIRE_VERIFY", "1"))),
        ("killed", "With a rank that dies", None),
        ("killed-enqueued", "With a rank that dies during calls on a stream", None),
    ] {
        if !print(|out| writeln!(out, "\n{title}"))? {
            // The checks have not all run.
            return Ok(ExitCode::FAILURE);
        }
        let mut job = Command::new(&program);
        job.args(["run", "-n", &ranks.to_string()])
            .args(round.starts_with("killed").then_some("--keep-going"));
        job.arg(&program).args([SUBCOMMAND, round]).envs(setting).stdin(Stdio::null());
        if !round.starts_with("killed") {
            passed &= job.status().context("cannot start the job")?.success();
            continue;
        }
        // The launcher's report of that death would look like a failure.
        let output = job.output().context("cannot start the job")?;
        let survived = String::from_utf8_lossy(&output.stdout).contains(SURVIVED);
        print(|out| out.write_all(if survived { &output.stdout } else { &output.stderr }))?;
        passed &= survived;
    }
    let verdict = if passed { "All checks passed." } else { "Some checks FAILED." };
    print(|out| writeln!(out, "\n{verdict}"))?;
    Ok(if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// One rank of a round.
pub fn rank(round: Round) -> Result<ExitCode> {
    rankwire::block_on(async {
        let world = rankwire::init().await?;
        ensure!(world.size() >= 2, "the GPU checks need at least 2 ranks");
        let is_staged = matches!(round, Round::Staged | Round::Verified);
        let rig = Rig::new(world, if is_staged { LONGEST_STAGED } else { LONGEST }).await?;
        let say = |line: String| {
            if rig.world.rank() == 0 { print(|out| writeln!(out, "  {line}")) } else { Ok(true) }
        };
        if matches!(round, Round::Killed | Round::KilledEnqueued) {
            let rig =
                if round == Round::Killed { rig.on(rig.world.clone()) } else { rig.enqueueing() };
            let die = |call| {
                drop(thread::spawn(move || {
                    thread::sleep(call * 5 / 2);
                    crate::os::signals::raise(crate::os::signals::SIGKILL)
                }))
            };
            rankwire_cli::gpu_checks::hazards::killed_peer(&rig, die).await?;
            say(format!("ok  {SURVIVED}"))?;
            return Ok(ExitCode::SUCCESS);
        }
        for (name, check) in rankwire_cli::gpu_checks::ALL {
            let start = Instant::now();
            check(&rig).await.with_context(|| format!("FAILED: {name}"))?;
            rig.world.barrier().await?;
            say(format!("ok  {name} ({:.1} s)", start.elapsed().as_secs_f64()))?;
        }
        for peer in (0..rig.world.size()).filter(|&peer| peer != rig.world.rank()) {
            let route = rig.world.route(peer).await?;
            let why =
                route.why_staged().map_or(String::new(), |reason| format!(", because {reason}"));
            say(format!("from rank {peer}: {}{why}", route.device_path().unwrap_or("staged")))?;
        }
        rig.world.barrier().await?;
        rig.world.close().await?;
        Ok(ExitCode::SUCCESS)
    })
}
