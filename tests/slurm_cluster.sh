#!/usr/bin/env bash
# A one-node SLURM cluster with two CPUs, kept in the folder $1, until this script is killed.
# tests/test_slurm.py starts it in namespaces of its own, so it reaches nothing and outlives nothing.
set -euo pipefail
cd "$1"
[ "$$" = 1 ] || { echo "Start this in new namespaces, as tests/test_slurm.py does." >&2; exit 1; }

# SLURM resolves no name unless some interface has an address. This one is kept for documentation.
hostname localhost
ip link set lo up
ip link add slurm0 type veth peer name slurm1
ip address add 192.0.2.1/24 dev slurm0
ip link set slurm0 up
ip link set slurm1 up

mkdir state spool
(umask 077 && head -c 1024 /dev/urandom > munge.key)
echo CgroupPlugin=cgroup/v1 > cgroup.conf
cat > slurm.conf <<CONF
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
# A requeued job waits for its last credential to expire.
AuthInfo=socket=$PWD/munge.socket,cred_expire=5
StateSaveLocation=$PWD/state
SlurmdSpoolDir=$PWD/spool
SlurmctldPidFile=$PWD/slurmctld.pid
SlurmdPidFile=$PWD/slurmd.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=2
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2 RealMemory=64000
PartitionName=usual Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2
CONF

munged --foreground --force --key-file "$PWD/munge.key" --socket "$PWD/munge.socket" \
    --pid-file "$PWD/munged.pid" --seed-file "$PWD/munged.seed" &
until [ -S munge.socket ]; do sleep 0.1; done
slurmctld -D &
slurmd -D &
until [ "$(sinfo --noheader --format=%t)" = idle ]; do sleep 0.2; done
touch ready
wait
