"""Opens a project for work, after putting right what an interrupted command or an upgrade left behind."""

from threatscope.config.params import Params, load_params
from threatscope.config.paths import ProjectPaths
from threatscope.config.tracking import tracking_uri
from threatscope.pipeline.installation import link_installation
from threatscope.pipeline.project.gitignore import ignore_outputs
from threatscope.pipeline.project.transaction import undo_interrupted_add
from threatscope.pipeline.user_parts import drop_broken_links
from threatscope.release.registry.store_identity import forget_other_store


def prepare_for_work(project: ProjectPaths) -> Params:
    """Return the project's settings, once the project is fit to work in.

    An interrupted `add` is undone, and DVC is told if the installed code or the tracking store is another than before.
    """
    undo_interrupted_add(project)
    ignore_outputs(project)
    params = load_params(project.params)
    link_installation(project)
    drop_broken_links(project)
    forget_other_store(project, tracking_uri(project, params.tracking))
    return params
