"""Says how many of a job's tokens are real, and what packing its rows would gain."""

from autotune.job.data_file import PROTEIN_END_TOKENS
from autotune.job.documents import Documents
from autotune.job.job import Job
from autotune.job.software import Software
from autotune.knobs.config import Config
from autotune.predictor.predict import predict_config

# Swiss-Prot's release 41 has 44,986,459 residues in 122,564 proteins, as its release notes say. The notes
# list the earlier releases too, and the mean has been from 350 to 370 since 1995.
TYPICAL_PROTEIN = 367
TYPICAL_SOURCE = "the mean in the release notes of Swiss-Prot 41"
LEAST_GAIN = 1.05


def real_speed(job: Job, tokens_per_s_per_gpu: float) -> str:
    """Returns a sentence with the speed in real tokens. It is empty if the rows have no padding."""
    if job.real_share == 1 or not tokens_per_s_per_gpu:
        return ""
    real = tokens_per_s_per_gpu * job.real_share
    return f"That is {real:,.0f} real tokens/s/GPU, since {1 - job.real_share:.1%} of the tokens are padding."


def packing_advice(job: Job, config: Config, software: Software) -> list[str]:
    """Packing changes which documents share a step, so it is never searched, and only advised."""
    if job.packed:
        unknown = (
            "Attention is priced as if one document filled each row, so shorter documents will run faster. "
            "Give their lengths with --data or --mean-length."
        )
        return [] if job.documents else [unknown]
    if job.documents:
        gain = _packing_gain(job, config, software)
        advice = (
            f"With --packed, the job is predicted to train {gain:.1f} times as many real tokens a second. "
            "Each step would then hold more documents."
        )
        if not job.model.masked_lm:
            advice += " The gain is smaller if your loader pads only to a batch's longest document."
        return [advice] if gain >= LEAST_GAIN and job.model.family != "bert" else []
    typical = _with_typical_proteins(job)
    if job.model.family != "esm2" or (gain := _packing_gain(typical, config, software)) < LEAST_GAIN:
        return []
    return [
        f"These speeds count padding. With proteins of {TYPICAL_PROTEIN} residues ({TYPICAL_SOURCE}), only "
        f"{typical.real_share:.0%} of the tokens are real, and --packed is predicted to train {gain:.1f} "
        "times as many real tokens a second. Give your own lengths with --data FILE."
    ]


def packing_gain(job: Job, config: Config, software: Software) -> float:
    """Returns how many times as many real tokens packing would train, or 1 where that is not known."""
    if job.packed or job.model.family == "bert" or not (job.documents or job.model.family == "esm2"):
        return 1.0
    return _packing_gain(job if job.documents else _with_typical_proteins(job), config, software)


def _with_typical_proteins(job: Job) -> Job:
    return job.but(documents=Documents(lengths=(TYPICAL_PROTEIN + PROTEIN_END_TOKENS,)))


def _packing_gain(job: Job, config: Config, software: Software) -> float:
    packed = job.but(packed=True)
    one_row = config.but(micro_batch_size=1) if packed.fine_tunes else config
    before = predict_config(job, config, software).tokens_per_s_per_gpu * job.real_share
    return predict_config(packed, one_row, software).tokens_per_s_per_gpu * packed.real_share / before
