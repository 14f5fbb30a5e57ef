"""The settings of the three samplers, and the options that one call of a sampler receives."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, structs

SamplerName = Literal["smc", "smc-prior", "mcmc"]
DeviceName = Literal["cpu", "cuda"]


class SmcSettings(Struct, frozen=True, forbid_unknown_fields=True):
    """The `[smc]` section: the effective sample size sought for each order at an effort of 1."""

    effective_size: Annotated[int, Meta(ge=50, le=2000)]


class McmcSettings(Struct, frozen=True, forbid_unknown_fields=True):
    """The `[mcmc]` section: the number of Metropolis steps in each chain at an effort of 1."""

    burn_in: Annotated[int, Meta(ge=50, le=1_000_000)]
    iterations: Annotated[int, Meta(ge=100, le=1_000_000)]


class SmcPriorSettings(Struct, frozen=True, forbid_unknown_fields=True):
    """The `[smc_prior]` section: the size and the tempering schedule of SMC from the prior."""

    particles: Annotated[int, Meta(ge=256, le=20_000)]
    moves: Annotated[int, Meta(ge=1, le=100)]  # Metropolis moves at each temperature
    schedule: Literal["adaptive", "power"]
    conditional_ess: Annotated[float, Meta(ge=0.3, le=0.999)]  # kept by each adaptive step
    # The power schedule's inverse temperatures are (i / steps) ** power.
    steps: Annotated[int, Meta(ge=1, le=5000)]
    power: Annotated[float, Meta(ge=1, le=20)]


class SamplerOptions(Struct, frozen=True):
    """Which sampler to run, on which device, with what effort and seed."""

    sampler: SamplerName
    effort: float  # multiplies the number of particles or steps
    seed: int
    device: DeviceName
    smc: SmcSettings
    mcmc: McmcSettings
    smc_prior: SmcPriorSettings

    def derive(
        self,
        *,
        sampler: SamplerName | None = None,
        effort: float | None = None,
        seed: int | None = None,
        device: DeviceName = "cpu",
    ) -> SamplerOptions:
        """Return a copy with these values replaced, for an auxiliary fit.

        The device defaults to the CPU, because a fit of a few TACs would leave a GPU idle.
        """
        return structs.replace(
            self,
            sampler=self.sampler if sampler is None else sampler,
            effort=self.effort if effort is None else effort,
            seed=self.seed if seed is None else seed,
            device=device,
        )
