#!/usr/bin/env bash
# Make the small results with which tests/storage/test_released_formats.py checks a format version.
# Usage, with that release's petfit on the PATH: archive_results.sh EMPTY_DIRECTORY ARCHIVE.tar.xz
# Records hold absolute paths, so use a neutral EMPTY_DIRECTORY such as /results.
set -euo pipefail
archive="$(realpath "$2")"
cd "$1"
petfit simulate -o phantom --voxels 520 --reference
mv phantom/true_regions.nii.gz phantom/labels.nii.gz
mv phantom/true_regions.tsv phantom/labels.tsv
prefix=study/sub-01/pet/sub-01
mkdir -p study/sub-01/pet
echo '{}' > study/dataset_description.json
mv phantom/scan.nii.gz "${prefix}_pet.nii.gz"
mv phantom/scan.json "${prefix}_pet.json"
tr , '\t' < phantom/blood.csv > "${prefix}_recording-manual_blood.tsv"
python - << 'END'
import json, nibabel, numpy as np
prefix = "study/sub-01/pet/sub-01"
sidecar = json.load(open(f"{prefix}_pet.json"))
scan = nibabel.load(f"{prefix}_pet.nii.gz").get_fdata()
labels = nibabel.load("phantom/labels.nii.gz").get_fdata()
columns = [sidecar["FrameTimesStart"], sidecar["FrameDuration"], scan[labels == 2].mean(axis=0)]
header = "frame_start\tframe_duration\tcortex[kBq/mL]"
np.savetxt(f"{prefix}_tacs.tsv", np.transpose(columns), "%.6g", "\t", header=header, comments="")
END
# A second data set, for comparisons: two sessions of regional TACs, the second at 60% occupancy.
mkdir sessions
echo '{}' > sessions/dataset_description.json
for session in baseline:1:1 blocked:0.4:2; do
    IFS=: read -r label binding seed <<< "$session"
    petfit simulate -o "$label" --phantom counts --voxels 5000 --blood hand --binding "$binding" --seed "$seed"
    prefix="sessions/sub-01/ses-$label/pet/sub-01_ses-$label"
    mkdir -p "$(dirname "$prefix")"
    cp "$label/scan.json" "${prefix}_pet.json"
    tr , '\t' < "$label/blood.csv" > "${prefix}_recording-manual_blood.tsv"
    python - "$label" "${prefix}_tacs.tsv" << 'END'
import csv, json, sys, nibabel, numpy as np
directory, table_path = sys.argv[1:]
sidecar = json.load(open(f"{directory}/scan.json"))
scan = nibabel.load(f"{directory}/scan.nii.gz").get_fdata()
labels = nibabel.load(f"{directory}/true_regions.nii.gz").get_fdata()
columns = {"frame_start": sidecar["FrameTimesStart"], "frame_duration": sidecar["FrameDuration"]}
for region in csv.DictReader(open(f"{directory}/true_regions.tsv"), delimiter="\t"):
    columns[f"{region['name']}[kBq/mL]"] = scan[labels == int(region["index"])].mean(axis=0)
values = np.transpose(list(columns.values()))
np.savetxt(table_path, values, "%.6g", "\t", header="\t".join(columns), comments="")
END
    petfit curves "${prefix}_tacs.tsv" -o "regional/$label" > /dev/null
done
petfit compare occupancy regional/baseline regional/blocked -o regional/occupancy > /dev/null
printf 'first\tsecond\nbaseline\tblocked\n' > regional/pairs.tsv
petfit compare retest regional/pairs.tsv -o regional/retest > /dev/null
petfit bids sessions sessions/derivatives/petfit-bayes participant
petfit bids sessions sessions/derivatives/petfit-bayes group --occupancy baseline blocked
image_arguments=("${prefix}_pet.nii.gz" --mask phantom/mask.nii.gz)
petfit run "${image_arguments[@]}" -o maps
petfit run "${image_arguments[@]}" --labels phantom/labels.nii.gz --reference phantom/reference.nii.gz -o reference
petfit curves "${prefix}_tacs.tsv" --config irreversible -o curves > /dev/null
petfit bids study study/derivatives/petfit-bayes participant
petfit bids study study/derivatives/petfit-bayes group
# Reports and figures are most of the bytes, and only their sizes are ever read again.
tar --exclude '*.html' --exclude '*.png' --exclude 'true_*' --exclude '*.lock' \
    --exclude blood.csv --owner 0 --group 0 \
    -cJf "$archive" phantom study sessions maps reference curves regional
