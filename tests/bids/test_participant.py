"""`petfit bids` on whole studies: the participant level, and the group level's summary of it."""

import json
import shutil

import nibabel
import numpy as np
import pytest

from petfit.domains.volume import read_volume
from petfit.io.dataset import read_table_dataset
from petfit.io.settings import make_request
from petfit.models.responses.convolution import Convolution
from tests.bids.layouts import read_group_table, write_file
from tests.processes import start_petfit


def test_concurrent_jobs_share_output_directory_and_prior(cli, study):
    output_directory = study / "derivatives/petfit-bayes"
    command = ["bids", study, output_directory, "--effort", 0.25, "-j", 1]

    def summarise_study(*options):
        cli(*command, "group", *options)
        return read_group_table(output_directory)

    jobs = [
        start_petfit(*command, "participant", "-q", "--participant_label", label)
        for label in ("01", "sub-02")
    ]
    assert [job.wait() for job in jobs] == [0, 0]
    priors = {path.read_bytes() for path in output_directory.rglob("*prior.json")}
    assert len(priors) == 1
    assert json.loads(priors.pop())["clusters"]
    assert [row["status"] for row in summarise_study()] == ["fitted", "fitted", "missing"]

    result = cli(*command, "participant", "--json", code=2)
    statuses = [outcome["status"] for outcome in json.loads(result.stdout)]
    assert statuses == ["up to date", "up to date", "failed"]
    assert "extrapolate" in result.stderr
    rows = summarise_study()
    index_page = (output_directory / "index.html").read_text()
    assert index_page.index("sub-03") < index_page.index("sub-01")
    assert "extrapolate" in index_page

    map_path = output_directory / "sub-01/pet/sub-01_model-BMA_meas-VT_mimap"
    assert json.loads(map_path.with_suffix(".json").read_text())["Units"] == "mL/cm^3"
    vd = read_volume(map_path.with_suffix(".nii.gz"))
    assert float(rows[0]["VT"]) == pytest.approx(np.median(vd[vd > 0]), rel=1e-5)
    cli("show", map_path.parent, "--voxel", 5, 9, 8, "-o", study / "a.png")
    assert "--overwrite" in cli(*command, "participant", "--seed", 1, code=2).stderr

    # Fitting the failed scan and editing another's blood must not affect the first.
    cli(*command, "participant", "--participant-label", "03", "--extend-blood")
    with next(study.glob("sub-02/pet/*blood.tsv")).open("a") as stream:
        stream.write("6000\t0.1\t0.5\n")
    rows = summarise_study("--participant-label", "01")
    assert [row["status"] for row in rows] == ["fitted", "stale", "fitted"]
    assert rows[0]["doubts"] == "n/a"
    assert rows[1]["VT"] == "n/a"
    assert "its options" in rows[2]["doubts"]
    cli(*command, "prepare", "--overwrite", "--extend-blood")
    assert "present prior" in summarise_study()[0]["doubts"]


@pytest.mark.parametrize(
    "name, content",
    [
        ("dataset_description.json", '{"GeneratedBy": [{"Name": "petfit"}]}'),
        ("sub-01/other.txt", ""),
    ],
)
def test_participant_rejects_directory_of_another_program(cli, study, tmp_path, name, content):
    write_file(tmp_path / "out" / name, content)
    result = cli("bids", study, tmp_path / "out", "participant", "--overwrite", code=2)
    assert "petfit-bayes" in result.stderr
    assert len(list((tmp_path / "out").iterdir())) == 1


def test_participant_rejects_unknown_label(cli, study, tmp_path):
    command = ["bids", study, tmp_path / "out", "participant", "--participant-label", "01", "07"]
    assert "no scan of 07" in cli(*command, code=2).stderr


def copy_ds004869(shared, root):
    """Copy the data set, keeping the frame times and six regions of each table."""
    shutil.copytree(shared / "data/bids/ds004869", root, copy_function=shutil.copyfile)
    for directory in (root, *root.rglob("*/")):
        directory.chmod(0o755)
    for path in root.rglob("*_tacs.tsv"):
        rows = [line.split("\t")[:8] for line in path.read_text().splitlines()]
        path.write_text("".join("\t".join(row) + "\n" for row in rows))


def simulate_image(table_path, shape, rng):
    """Return noisy TACs with a V_D of 3, for the frames and the blood of a table."""
    dataset = read_table_dataset(table_path, make_request())
    input_function = dataset.input_model.input_function
    frames = dataset.load_tacs().frames
    convolution = Convolution(input_function.tracer, np.array([0.03, 0.3]))
    tissue_tac = convolution.compute_frame_values(frames) @ [0.06, 0.3]
    tac = 0.95 * tissue_tac + 0.05 * input_function.compute_blood_tac(frames)
    return tac + rng.normal(size=shape) * tac.mean() * frames.duration**-0.5


def test_bids_fits_ds004869_with_simulated_images(cli, shared, tmp_path):
    root = tmp_path / "study"
    copy_ds004869(shared, root)
    rng = np.random.default_rng(0)
    for sidecar_path in root.glob("sub-*/*/pet/*_pet.json"):
        name = sidecar_path.name.removesuffix("_pet.json")
        shape = (9, 9, 8, len(json.loads(sidecar_path.read_text())["FrameTimesStart"]))
        if name == "sub-13_ses-test":  # its blood cannot be used
            activity = np.ones(shape)
        else:
            activity = simulate_image(next(root.rglob(f"{name}_*tacs.tsv")), shape, rng)
        image = nibabel.Nifti1Image(activity, np.eye(4), dtype="f4")
        image.to_filename(sidecar_path.with_suffix(".nii.gz"))
    output_directory = root / "derivatives/petfit-bayes"
    options = ["--effort", 0.25, "-j", 1]
    log = cli("bids", root, output_directory, "participant", *options, code=2).stderr
    assert log.index("too far to extrapolate") < log.index("Fitting")
    assert "2 of 12 failed: sub-13_ses-test, sub-13_ses-test_desc-gtmseg." in log

    cli("bids", root, output_directory, "group")
    rows = read_group_table(output_directory)
    assert {row["source"][:15] for row in rows if row["status"] == "failed"} == {"sub-13_ses-test"}
    medians = [float(row["VT"]) for row in rows if row["name"] == "mask median"]
    np.testing.assert_allclose(medians, [3.0] * 5, rtol=0.05)
    assert len(rows) == 5 + 30 + 2
    records = [json.loads(path.read_text()) for path in output_directory.rglob("sub-*run.json")]
    assert len({record["learned"]["slowest_rate"] for record in records}) == 1
    assert not any("report_failed" in record["warning_codes"] for record in records)
