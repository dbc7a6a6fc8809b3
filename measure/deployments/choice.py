"""Which kind of deployment a config asks for."""

from kvfill.measure.config import DeploymentConfig
from kvfill.measure.deployments.opened import Deployment
from kvfill.measure.progress import OnProgress


def deployment_of(
    config: DeploymentConfig,
    on_progress: OnProgress,
    for_traffic: bool = False,
    explains: bool = False,
) -> Deployment:
    if config.url is not None:
        from kvfill.measure.deployments.running_server import RunningServer

        return RunningServer(config, on_progress)
    from kvfill.measure.deployments.own_engine import OwnEngine  # Only this needs torch.

    return OwnEngine(config, on_progress, for_traffic, explains)
