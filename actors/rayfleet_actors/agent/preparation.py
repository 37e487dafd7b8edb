"""Fills an attempt's workspace with its code and its earlier outputs."""

from rayfleet.errors import FleetError
from rayfleet.specs.action import UPLOADED_CODE
from rayfleet_actors.agent.errors import LaunchFailed
from rayfleet_actors.agent.launchers.launcher import Job
from rayfleet_actors.agent.launchers.process import submitters_folder
from rayfleet_actors.agent.workspace import transfers
from rayfleet_actors.agent.workspace.cache import Cache
from rayfleet_actors.protocol.messages import AgentConfig, Head


async def fill_workspace(job: Job, config: AgentConfig, head: Head, cache: Cache) -> None:
    launch = job.launch
    await job.workspace.create(with_work=not submitters_folder(launch, config))
    if code := launch.spec.code:
        job.say("fetching its code")
        try:
            if UPLOADED_CODE.fullmatch(code):
                await transfers.fetch_code(head, cache, code, job.workspace.work)
            else:
                # Imported late, as it loads an HTTP client.
                from rayfleet_actors.agent.workspace.downloads import fetch_archive

                await fetch_archive(launch, job.workspace.work, config.settings.code_signer)
        except (FleetError, OSError) as error:
            raise LaunchFailed(f"code: {error}") from None
    if launch.restore_outputs:
        job.say("restoring its outputs")
        await transfers.restore_outputs(head, launch.key.action, job.workspace.outputs)
