#!/usr/bin/env bash
# Run the two SLURM examples of docs/studies.md, as they are printed, on a one-node Slurm.
# It needs root on a machine without a running Slurm, Debian's slurm-wlm and munge, and on the
# PATH a petfit that has the extra dask and dask-jobqueue. It removes its files and daemons on exit.
set -euo pipefail
page_path="$(cd "$(dirname "$0")/.." && pwd)/docs/studies.md"
work_directory="$(mktemp -d)"
chmod 755 "$work_directory"
cd "$work_directory"
trap 'scancel --user root || true; kill $(jobs -p) || true; wait; rm -rf "$work_directory"' EXIT

# The examples request up to 16 cores, so the node declares 16 regardless of its hardware.
export SLURM_CONF="$work_directory/slurm.conf"
cat > "$SLURM_CONF" <<END
ClusterName=examples
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$work_directory/munge.socket
StateSaveLocation=$work_directory/state
SlurmdSpoolDir=$work_directory/spool
SlurmctldPidFile=$work_directory/slurmctld.pid
SlurmdPidFile=$work_directory/slurmd.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
NodeName=$(hostname -s) NodeAddr=127.0.0.1 CPUs=16 RealMemory=16000
PartitionName=all Nodes=ALL Default=YES State=UP
END
mkdir state spool
mungekey --create --keyfile munge.key
munged --foreground --force --key-file "$work_directory/munge.key" \
    --socket "$work_directory/munge.socket" --pid-file "$work_directory/munge.pid" \
    --seed-file "$work_directory/munge.seed" 2> munge.log &
sleep 1
slurmctld -D > slurmctld.log 2>&1 &
slurmd -D > slurmd.log 2>&1 &
timeout 60 bash -c 'until sinfo --noheader 2> /dev/null | grep -q idle; do sleep 1; done'

extract_example() { sed -n "/^### $1/,/^\`\`\`$/p" "$page_path" | sed '1,/^```[a-z]/d;$d'; }

for label in 01 02 03; do
    petfit simulate --quiet -o phantom --voxels 3000 --seed "$((10#$label))" --overwrite
    prefix="study/sub-$label/pet/sub-$label"
    mkdir -p "$(dirname "$prefix")"
    cp phantom/scan.nii.gz "${prefix}_pet.nii.gz"
    cp phantom/scan.json "${prefix}_pet.json"
    tr , '\t' < phantom/blood.csv > "${prefix}_recording-manual_blood.tsv"
done
echo '{}' > study/dataset_description.json
bash -ec "$(extract_example 'A SLURM array')"
timeout 600 bash -c 'while squeue --noheader | grep -q .; do sleep 2; done'
test "$(grep -c fitted study/derivatives/petfit-bayes/group.tsv)" = 3
echo "The array fitted all three scans."

cd phantom
timeout 600 python -c "$(extract_example Dask)"
petfit run scan.nii.gz --mask mask.nii.gz --input blood.csv -o local --quiet
cmp scan_petfit/vd.nii.gz local/vd.nii.gz
echo "The Dask cluster gave the maps of a local run."
