#!/bin/sh
# Runs a Rankwire program under Slurm, as one rank for each task:
#
#     sbatch deploy/slurm.sbatch ./solver --steps 100
#     sbatch --nodes=8 --ntasks-per-node=4 --gpus-per-node=4 deploy/slurm.sbatch ./train
#
#SBATCH --job-name=rankwire
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --time=01:00:00
set -eu
: "${1:?usage: sbatch slurm.sbatch PROGRAM [ARG...]}"

# A secret for this job alone, so the nodes need not share a home folder.
RANKWIRE_SECRET=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RANKWIRE_SECRET

# Remove --kill-on-bad-exit if the program survives lost ranks with `shrink`.
exec srun --export=ALL --kill-on-bad-exit "$@"
