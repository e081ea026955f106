"""Projected evidence: each config runs as a proxy on fewer GPUs, and the predictor scales the result up."""

from dataclasses import replace

from autotune.predictor.predict import predict_config
from autotune.projection.project import project
from autotune.projection.proxy import Proxy, proxy_of
from autotune.records.result import Point, Result
from autotune.records.study import Setup, Trial
from autotune.study.executor import Executor
from autotune.study.trial_spec import TrialSpec


class ProjectedExecutor(Executor):
    def __init__(self, proxies: Executor) -> None:
        """`proxies` measures each proxy."""
        super().__init__(proxies.setup)
        self._proxies, self.slots = proxies, proxies.slots

    def evaluate(self, number: int, spec: TrialSpec) -> Result:
        return self.run(number, spec).result

    def run(self, number: int, spec: TrialSpec) -> Trial:
        ran = self._proxies.run(number, as_proxy(self.setup, spec))
        assert ran.job
        return ran.but(
            config=spec.config,
            result=project(self.setup, spec.config, Proxy(ran.job, ran.config), ran.result),
            predicted=self.predict(spec),
            proxy=Point(config=ran.config, result=ran.result),
        )

    def cancel(self) -> None:
        self._proxies.cancel()

    def close(self) -> None:
        self._proxies.close()


def as_proxy(setup: Setup, spec: TrialSpec) -> TrialSpec:
    """Returns the same trial for the config's proxy, with its limit on the step time scaled to match."""
    job, config = proxy_of(setup, spec.config)
    real_s = predict_config(setup.job, spec.config, setup.software).step_time_s
    proxy_s = predict_config(job, config, setup.software).step_time_s
    limit_s = spec.give_up_above_s and spec.give_up_above_s * proxy_s / real_s
    return replace(spec, job=job, config=config, give_up_above_s=limit_s)
