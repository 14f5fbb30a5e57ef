"""The methods paragraph of a report, for users to adapt in a paper."""

from petfit.config.settings import Settings
from petfit.diagnostics import WarningCode
from petfit.inference.result import ScanSummary
from petfit.input_models.base import InputModel
from petfit.models.priors.rate_bounds import compute_bound_quantile
from petfit.storage.run_record import RunRecord

_SAMPLER_NAMES = {
    "smc": "adaptive importance sampling, with tempered sequential Monte Carlo where needed",
    "smc-prior": "sequential Monte Carlo tempered from the prior",
    "mcmc": "Metropolis sampling with Gelfand and Dey's estimator",
}
_PRIOR_CLAUSES = {
    "learned": "The prior over model order, rates and amplitudes was learned from the scan "
    "(empirical Bayes) and mixed with a log-uniform prior",
    "saved": "The prior was fixed beforehand and shared between scans",
    "standard": "Rates and K1 had log-uniform priors, and the components' fractions of K1 a flat "
    "Dirichlet prior",
    "custom": "Amplitudes and rates had the priors stated in the settings",
}
_ERROR_CLAUSES = {
    "robust": "Outlying frames were winsorised, and errors then followed a normal distribution",
    "t": "Errors followed a Student t distribution",
    "normal": "Errors followed a normal distribution",
}
# By the source of the noise profile.
_VARIANCE_CLAUSES = {
    "scan": "with each frame's relative variance measured from the scan",
    "curves": "with relative variances learned from the curves' residuals",
    "weights": "with the frame weights supplied",
    "formula": "with relative variances from the activity and duration of each frame",
}
_EXCLUSION_SENTENCES = {
    WarningCode.FRAME_DAMAGED: "Corrupt frames were excluded.",
    WarningCode.BLOOD_SAMPLE_ODD: "Outlying blood samples were excluded.",
}
_ORDER_WORDS = ("one", "two", "three")


def write_methods_paragraph(record: RunRecord, input_model: InputModel, is_regional: bool) -> str:
    """Describe a run's data, models, priors and outcomes in prose.

    `is_regional` says whether the fitted TACs were regional, rather than those of voxels.
    """
    sentences = [
        *_describe_data(record, input_model, is_regional),
        *_describe_errors(record, input_model),
        *_describe_prior(record),
        *_describe_outcomes(record),
    ]
    return " ".join(sentences)


def _describe_data(record: RunRecord, input_model: InputModel, is_regional: bool) -> list[str]:
    """Return the sentences on the TACs, the kinetic models, the input and the excluded data."""
    settings = record.settings
    estimates = record.estimates
    tac_kind = "regional" if is_regional else "voxel"
    sentences = [
        f"The {tac_kind} time-activity curves were fitted with petfit {record.versions['petfit']} "
        "(after Zhou, Aston and Johansen, J Appl Stat 40(5), 2013), using "
        f"{settings.model.input_description} and {_describe_models(settings)}."
    ]
    is_arrival_unseen = WarningCode.ARRIVAL_UNSEEN in record.warning_codes
    sentences += input_model.describe_methods(settings, estimates.delay, is_arrival_unseen)
    if estimates.reference:
        sentences.append(f"The reference curve was {estimates.reference.name}.")
    sentences += [
        text for code, text in _EXCLUSION_SENTENCES.items() if code in record.warning_codes
    ]
    return sentences


def _describe_models(settings: Settings) -> str:
    """Return a noun phrase for the candidate models, and their treatment of the blood volume."""
    model = settings.model
    order_odds = model.select_tissue_orders(model.order_odds)
    *first_words, last_word = (
        word for word, odds in zip(_ORDER_WORDS, order_odds, strict=False) if odds
    )
    orders = f"{', '.join(first_words)} or {last_word}" if first_words else last_word
    noun = "compartment" if orders == "one" else "compartments"
    phrase = model.description_template.format(f"models of {orders} reversible tissue {noun}")
    if settings.null_order != "off":
        phrase += ", as well as a model with no tissue"
    if settings.fixed_vb is not None:
        return f"{phrase}, with the blood volume fixed at {settings.fixed_vb:.1%}"
    if model.likelihood.blood_volume:
        return f"{phrase}, with a fitted blood volume"
    return f"{phrase}, without a blood volume"


def _describe_errors(record: RunRecord, input_model: InputModel) -> list[str]:
    """Return the sentences on the noise model and the shared errors."""
    estimates = record.estimates
    if record.settings.variance == "activity":
        variance_clause = (
            "with variance proportional to the fitted activity over the frame duration"
        )
    else:
        variance_clause = _VARIANCE_CLAUSES[estimates.noise_profile.source]
    sentences = [f"{_ERROR_CLAUSES[record.settings.errors]}, {variance_clause}."]
    if estimates.model_discrepancy_sd is not None:
        sentences.append(
            f"Intervals include {input_model.error_description}, and a model discrepancy whose SD "
            f"was estimated at {estimates.model_discrepancy_sd:.1%}."
        )
    return sentences


def _describe_prior(record: RunRecord) -> list[str]:
    """Return the sentences on the prior, and on any use of neighbouring voxels."""
    settings = record.settings
    estimates = record.estimates
    sentences = [f"{_PRIOR_CLAUSES[str(estimates.prior_kind)]}; {_describe_rate_bound(estimates)}."]
    if settings.model.separates_tissues and not settings.custom_prior:
        sentences.append(
            "A non-local prior kept the compartments distinct (Johnson and Rossell, 2010)."
        )
    if estimates.local_prior:
        sentences.append(
            "Each voxel's prior was adapted to its neighbours, without smoothing the data."
        )
    if estimates.spatial:
        sentences.append(
            "Kinetic components were denoised across neighbouring voxels by an edge-preserving "
            "wavelet filter, and model order had a Potts prior, both allowing for the measured "
            f"noise correlation of {estimates.spatial.noise_correlation:.2f} between adjacent "
            "voxels."
        )
    if record.files.labels and not settings.custom_prior:
        sentences.append(
            "Each region's mean curve was fitted separately, with log-uniform priors on rates "
            "and K1."
        )
    return sentences


def _describe_rate_bound(estimates: ScanSummary) -> str:
    """Return a clause on the prior's lower bound on the washout rate: fixed, or marginalised."""
    if not estimates.rate_bounds:
        return f"the slowest washout rate allowed was {estimates.slowest_rate:.3g} per minute"
    low = compute_bound_quantile(estimates.rate_bounds, 0.05)
    high = compute_bound_quantile(estimates.rate_bounds, 0.95)
    return (
        "the lower bound on the washout rate was marginalised, with 90% of its mass from "
        f"{low:.2g} to {high:.2g} per minute"
    )


def _describe_outcomes(record: RunRecord) -> list[str]:
    """Return the sentences on the sampler, the outcome, and the results derived from it."""
    settings = record.settings
    sentences = [
        f"Each model's posterior and evidence were computed by {_SAMPLER_NAMES[settings.sampler]}.",
        f"{settings.model.outcome.description.capitalize()} is the {settings.vd_statistic} of the "
        "posterior averaged over the models, and is given with its central 90% credible interval.",
    ]
    if settings.glucose:
        sentences.append(
            f"CMRglc was computed with a plasma glucose of {settings.glucose:g} mmol/L and a "
            f"lumped constant of {settings.lumped_constant:g}."
        )
    elif settings.free_fraction:
        sentences.append(
            f"It was also divided by a free fraction in plasma of {settings.free_fraction:.3g}."
        )
    if settings.shared_k1_k2:
        sentences.append("Regions were also fitted with two tissues and a shared K1/k2.")
    if (start_seconds := record.estimates.graphical_start) is not None:
        sentences.append(f"The graphical methods started at {start_seconds / 60:.3g} minutes.")
    return sentences
