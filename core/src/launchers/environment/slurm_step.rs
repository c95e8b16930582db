//! Whether the Slurm step in this process's variables is its own.
//!
//! Those variables are inherited far beyond a step's tasks: by what is typed into `srun --pty bash`,
//! by the jobs of an `sbatch` or `salloc` that a task runs, and by a `tmux` that outlives the step.
//! Where the ancestors prove nothing, as in a container, the variables are believed.

use rankwire_base::os::processes::{Process, has_hosts_process_ids};

use super::Environment;

const MARKER: &str = "SLURM_STEP_NUM_TASKS";
/// The marks of launchers whose rank may have run `srun`, and what else of theirs would count.
const OUTER_LAUNCHERS: [(&str, &[&str]); 2] =
    [("TORCHELASTIC_RUN_ID", &["WORLD_SIZE"]), ("OMPI_COMM_WORLD_RANK", &[])];

/// Removes the step's variables if they are stale, and returns a warning if it had several tasks.
/// If they are not, removes those that the step has inherited from another launcher.
pub(super) fn review(environment: &mut Environment) -> Option<String> {
    let tasks = environment.text(MARKER)?.to_owned();
    let task: i32 = environment.number("SLURM_TASK_PID")?;
    let lineage: Vec<_> = Process::lineage(std::process::id() as i32).collect();
    let Some(reason) = why_stale(environment, &lineage, task) else {
        let task = lineage.iter().find(|process| process.id == task)?;
        for (marker, others) in OUTER_LAUNCHERS {
            if environment.text(marker).is_some_and(|value| task.started_with(marker, value)) {
                environment.0.retain(|name, _| name != marker && !others.contains(&name.as_str()));
            }
        }
        return None;
    };
    let has_own_pmi = environment.text("MPI_LOCALRANKID").is_some();
    let has_own_pmix =
        environment.text("PMIX_NAMESPACE").is_some_and(|it| !it.starts_with("slurm."));
    environment.0.retain(|name, _| {
        !name.starts_with("SLURM_")
            && (has_own_pmi || !name.starts_with("PMI_"))
            && (has_own_pmix || !name.starts_with("PMIX_"))
    });
    (tasks != "1").then(|| {
        format!(
            "this process is a job of one, although Slurm's {MARKER} is {tasks}: {reason}. \
             Start it with srun for more ranks, or set RANKWIRE_SIZE=1 to be rid of this warning"
        )
    })
}

fn why_stale(environment: &Environment, lineage: &[Process], task: i32) -> Option<&'static str> {
    let daemon = lineage.iter().position(|process| process.name == "slurmstepd");
    if daemon.is_some_and(|at| is_of_another_step(environment, &lineage[at].command_line())) {
        return Some("that is inherited from the step that submitted this job");
    }
    let depth = lineage.iter().position(|process| process.id == task);
    let mut below_task = lineage.iter().take(depth.map_or(usize::MAX, |depth| depth + 1)).skip(1);
    // Without `--pty`, every task may have a shell, as in `srun xterm`.
    let is_only_shell = depth.is_none() || environment.text("SLURM_PTY_PORT").is_some();
    if is_only_shell && below_task.any(|it| it.is_interactive_shell) {
        return Some("it was started from an interactive shell, and not by srun");
    }
    let sees_slurm = || has_hosts_process_ids() || Process::all().any(|it| it.name == "slurmd");
    (daemon.is_none() && Process::with_id(task).is_none() && sees_slurm())
        .then_some("that step's task has ended, or runs on another host")
}

/// By the title of its daemon, such as `slurmstepd: [12.0+1]` or `slurmstepd: [12.batch]`.
fn is_of_another_step(environment: &Environment, title: &str) -> bool {
    let id = title.split(['[', ']', '+']).nth(1).and_then(|id| id.split_once('.'));
    let Some((job, step)) = id else { return false };
    let differs = |text: &str, name| {
        text.parse::<u64>().is_ok_and(|number| environment.number(name) != Some(number))
    };
    // Each component of a heterogeneous job has an id of its own, and is told the first one's.
    let is_component = environment.text("SLURM_HET_SIZE").is_some();
    ["batch", "extern", "interactive"].iter().any(|special| step.starts_with(special))
        || differs(step, "SLURM_STEP_ID")
        || differs(job, "SLURM_JOB_ID") && !is_component
}
