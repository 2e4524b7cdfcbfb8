"""The page of a rollout. It needs only the trace store, and never stops or restarts anything."""

from evalship.rollout.report import rollout_page as render_rollout
from evalship.rollout.state import latest_trials
from evalship.rollout.status import trial_status
from evalship.viewer.pages import NotFound, Page, PageRequest


def rollout_page(request: PageRequest) -> Page:
    """The trial that a suite served last, by default of the suite that had traffic last."""
    trials = {watcher.trial.suite: watcher for watcher in latest_trials()}
    name = request.query.get("suite") or next(iter(trials), "")
    if name and name not in trials:
        raise NotFound("No candidate of this suite has been served.")
    status = trial_status(trials[name].trial, trials[name].terms) if name else None
    own = None
    if status and not request.read_only:
        own = request.project.serving(name, status.trial.present)
    values = {"read_only": request.read_only, "choices": {it: it for it in sorted(trials)}}
    return Page(render_rollout(status, own or f"{name}.eval.yaml", served=True, **values))
