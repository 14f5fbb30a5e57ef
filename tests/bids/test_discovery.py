"""Selecting a study's images, tables, masks and processed blood by their names."""

import pytest

from petfit.bids.discovery import DiscoveryOptions, find_sources
from petfit.errors import InputError
from tests.bids.layouts import BLOODSTREAM, PETPREP, list_sources, write_file, write_placeholders


def write_preprocessed_scan(root, label, *variants):
    """Write a raw image's placeholder, and one in PETPrep's directory for each of `variants`."""
    prefix = f"sub-{label}/pet/sub-{label}"
    write_placeholders(root, f"{prefix}_pet.nii")
    for variant in variants:
        write_placeholders(root, f"{PETPREP}/{prefix}_{variant}_pet.nii.gz")


def list_source_names(root):
    return [source.name for source in list_sources(root)]


def list_blood_analyses(root, **discovery_options):
    """Return the bloodstream analysis of each blood file of the study's only source."""
    (source,) = list_sources(root, **discovery_options)
    return [path.relative_to(root).parts[2] for path in source.blood]


@pytest.mark.parametrize(
    "first_spaces, second_spaces, expected_suffix",
    [
        (["MNI", "T1w"], ["MNI", "T1w"], "_space-T1w"),
        (["MNI", "T1w"], ["MNI"], "_space-MNI"),
        (["", "T1w"], ["", "MNI", "T1w"], ""),
    ],
)
def test_discovery_selects_one_space(tmp_path, first_spaces, second_spaces, expected_suffix):
    for label, spaces in enumerate((first_spaces, second_spaces)):
        variants = [f"space-{space}_desc-preproc" if space else "desc-preproc" for space in spaces]
        write_preprocessed_scan(tmp_path, label, *variants)
    assert list_source_names(tmp_path) == [f"sub-0{expected_suffix}", f"sub-1{expected_suffix}"]
    for source in list_sources(tmp_path):
        assert source.is_processed
        assert not source.error_message


def test_discovery_names_available_spaces_when_one_is_missing(tmp_path):
    write_preprocessed_scan(tmp_path, 1, "space-T1w_desc-preproc")
    write_preprocessed_scan(tmp_path, 2, "space-MNI_desc-preproc")
    first, second = list_sources(tmp_path)
    assert not first.error_message
    assert "only in these: MNI" in second.error_message
    with pytest.raises(InputError, match=r"no image is in the space t1w.*MNI, T1w"):
        list_sources(tmp_path, space="t1w")


def test_discovery_prefers_motion_corrected_image_to_raw(tmp_path):
    write_preprocessed_scan(tmp_path, 1, "desc-hmc")
    assert [source.path.name for source in list_sources(tmp_path)] == ["sub-1_desc-hmc_pet.nii.gz"]


@pytest.mark.parametrize("space, space_entity", [(None, ""), ("T1w", "_space-T1w")])
def test_discovery_prefers_petprep_image_and_finds_its_mask(tmp_path, space, space_entity):
    prefix = f"{PETPREP}/sub-1/pet/sub-1"
    write_placeholders(tmp_path, "sub-1/pet/sub-1_pet.nii", "sub-2/pet/sub-2_pet.json")
    for entity in ("", "_space-T1w"):
        write_placeholders(tmp_path, f"{prefix}{entity}_desc-preproc_pet.nii.gz")
        write_placeholders(tmp_path, f"{prefix}{entity}_desc-brain_mask.nii.gz")
    write_placeholders(tmp_path, f"{prefix}_seg-gtm_tacs.tsv")
    write_placeholders(tmp_path, "derivatives/blood/sub-1/pet/sub-1_bloodproc.tsv")
    image, table, missing = find_sources(tmp_path, tmp_path / "out", DiscoveryOptions(space))
    assert image.path == tmp_path / f"{prefix}{space_entity}_desc-preproc_pet.nii.gz"
    assert image.mask == tmp_path / f"{prefix}{space_entity}_desc-brain_mask.nii.gz"
    assert image.blood
    assert table.blood == image.blood
    assert "no regional curves" in missing.error_message
    assert not find_sources(tmp_path, tmp_path / "out", DiscoveryOptions(raw_blood=True))[0].blood


@pytest.mark.parametrize("entities", ["pvc-GTM_desc-preproc", "desc-preproc_pvc-GTM"])
def test_discovery_gives_partial_volume_correction_its_own_cohort(tmp_path, entities):
    write_preprocessed_scan(tmp_path, 1, "space-T1w_desc-preproc", f"space-T1w_{entities}")
    mask = f"{PETPREP}/sub-1/pet/sub-1_space-T1w_desc-brain_mask.nii.gz"
    other_masks = [mask.replace("T1w", "MNI"), mask.replace("desc-brain", "desc-ref")]
    write_placeholders(tmp_path, mask, *other_masks)
    sources = list_sources(tmp_path)
    assert {source.name: source.cohort for source in sources} == {
        "sub-1_space-T1w": "UNKNOWN",
        "sub-1_space-T1w_pvc-GTM": "UNKNOWN_pvc-GTM",
    }
    assert {source.mask for source in sources} == {tmp_path / mask}


def test_discovery_skips_static_and_uncorrected_reconstructions(cli, tmp_path):
    write_placeholders(tmp_path, "sub-2/pet/sub-2_rec-acstat_pet.nii")
    command = ["bids", tmp_path, tmp_path / "out", "participant", "--participant-label", "2"]
    assert "has only reconstructions" in cli(*command, code=2).stderr
    for label in ("acdyn2", "nacdyn", "nacstat", "acstat1", "osem"):
        write_placeholders(tmp_path, f"sub-1/pet/sub-1_rec-{label}_pet.nii")
    write_placeholders(tmp_path, f"{PETPREP}/sub-1/pet/sub-1_rec-nacdyn_seg-gtm_tacs.tsv")
    assert list_source_names(tmp_path) == ["sub-1_rec-acdyn2", "sub-1_rec-osem"]
    assert "acstat is static, so it is not fitted" in cli(*command).stderr


def test_discovery_selects_among_bloodstream_analyses(tmp_path):
    prefix = "sub-1/ses-a/pet/sub-1_ses-a"
    write_placeholders(tmp_path, f"{prefix}_pet.nii")
    write_placeholders(tmp_path, f"derivatives/petfit/Other/{prefix}_inputfunction.tsv")
    write_placeholders(tmp_path, f"derivatives/bloodstream/Hill/{prefix}_inputfunction.tsv")
    assert list_blood_analyses(tmp_path) == ["Hill"]
    write_placeholders(tmp_path, f"derivatives/bloodstream/GAM/{prefix}_inputfunction.tsv")
    with pytest.raises(InputError, match="Choose one of GAM, Hill with --processed-blood"):
        list_blood_analyses(tmp_path)
    assert list_blood_analyses(tmp_path, raw_blood=True) == []
    write_placeholders(tmp_path, f"{BLOODSTREAM}/sub-1/ses-a/sub-1_ses-a_inputfunction.tsv")
    assert list_blood_analyses(tmp_path) == ["Primary_Analysis"]
    assert list_blood_analyses(tmp_path, processed_blood="GAM") == ["GAM"]
    with pytest.raises(InputError, match="called gam"):
        list_blood_analyses(tmp_path, processed_blood="gam")


def test_processed_blood_applies_only_to_its_session(tmp_path):
    for session in "ab":
        write_placeholders(tmp_path, f"sub-1/ses-{session}/pet/sub-1_ses-{session}_pet.nii")
    write_placeholders(tmp_path, f"{BLOODSTREAM}/sub-1/ses-a/pet/sub-1_inputfunction.tsv")
    first, second = list_sources(tmp_path)
    assert first.blood
    assert not first.lacks_processed_blood
    assert not second.blood
    assert second.lacks_processed_blood


def test_processed_blood_is_inherited_and_found_from_sibling_derivative(tmp_path):
    write_placeholders(
        tmp_path,
        "derivatives/prep/sub-1/pet/sub-1_rec-a_desc-mc_pet.nii",
        "derivatives/blood/sub-1/pet/sub-1_inputfunction.tsv",
        "sub-1/pet/sub-1_rec-a_run-1_pet.nii",
        "sub-2/pet/sub-2_recording-a_blood.tsv",
    )
    image, missing = find_sources(tmp_path, tmp_path / "out", DiscoveryOptions())
    assert image.name == "sub-1_rec-a"
    assert image.blood
    assert missing.error_message
    actual = find_sources(tmp_path / "derivatives/prep", tmp_path / "out", DiscoveryOptions())
    assert actual == [image]


@pytest.mark.parametrize(
    "spellings",
    [
        ["[11C]PBR28", "PBR28 [11C]", "[\u00b9\u00b9C]PBR-28", "C-11 pbr28"],
        ["[11C]-(R)-PK11195", "(R)-[11C]PK11195"],
        ["18F-FDG", "Fluorodeoxyglucose"],
    ],
)
def test_tracer_name_is_normalised(tmp_path, spellings):
    for label, spelling in enumerate(spellings):
        prefix = f"sub-{label}/pet/sub-{label}"
        write_placeholders(tmp_path, f"{prefix}_pet.nii")
        write_file(tmp_path / f"{prefix}_pet.json", {"TracerName": spelling})
    assert len({source.tracer for source in list_sources(tmp_path)}) == 1
