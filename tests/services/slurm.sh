#!/usr/bin/env bash
# Runs a one-node SLURM cluster in DIRECTORY, submits its job.sh, and has that requeued twice.
# It must run in network and process namespaces of its own, so it reaches nothing and leaves nothing behind.
set -euo pipefail
cd "$1"
ip link set lo up
ip address add 127.0.0.2/8 dev lo
hostname localhost

mkdir -p state spool
head -c 1024 /dev/urandom > munge.key
chmod 400 munge.key
munged --force --key-file="$PWD/munge.key" --socket="$PWD/munge.socket" --pid-file="$PWD/munge.pid" \
    --log-file="$PWD/munge.log" --seed-file="$PWD/munge.seed"

export SLURM_CONF="$PWD/slurm.conf"
cat > slurm.conf <<END
ClusterName=test
SlurmctldHost=localhost(127.0.0.2)
SlurmUser=root
AuthInfo=socket=$PWD/munge.socket
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SlurmdParameters=config_overrides
SchedulerParameters=requeue_delay=0
MpiDefault=none
KillWait=5
StateSaveLocation=$PWD/state
SlurmdSpoolDir=$PWD/spool
SlurmctldPidFile=$PWD/slurmctld.pid
SlurmdPidFile=$PWD/slurmd.pid
SlurmctldLogFile=$PWD/slurmctld.log
SlurmdLogFile=$PWD/slurmd.log
NodeName=localhost NodeAddr=127.0.0.2 CPUs=4
PartitionName=all Nodes=ALL Default=YES MaxTime=INFINITE State=UP
END
slurmctld
slurmd -N localhost
until [ "$(sinfo --noheader --format=%t)" = idle ]; do sleep 1; done

job=$(sbatch --parsable job.sh)
is_queued() { [ -n "$(squeue --noheader --jobs="$job")" ]; }
for attempt in 0 1; do
    while [ ! -e "waiting-$attempt" ]; do is_queued; sleep 1; done
    # With a limit that is nearer than the signal's lead, SLURM sends the signal.
    scontrol update JobId="$job" TimeLimit=10
    while ! scontrol show job "$job" | grep -q "JobState=PENDING"; do is_queued; sleep 1; done
    scontrol update JobId="$job" TimeLimit=60 StartTime=now
done
while is_queued; do sleep 1; done
