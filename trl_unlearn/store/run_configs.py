"""Reads and writes a run's config, part of which is kept in private/."""

import os

from trl_unlearn.configs.common import RunConfig
from trl_unlearn.configs.loading import Overrides, UnknownMethodError, load_config, to_yaml
from trl_unlearn.configs.private_keys import take_private_keys
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.files import write_text
from trl_unlearn.core.stored import write_json
from trl_unlearn.store.run_folder import RunFolder


def read_config(folder: RunFolder, *overrides: Overrides) -> RunConfig:
    """Load a run's config. A trained run shared without private/ gets those keys' defaults."""
    is_readable = any(
        os.access(path, os.R_OK) for path in (folder.private_config, folder.checkpoint)
    )
    is_trained = folder.summary.exists() or folder.model.exists()
    private = is_readable or not is_trained
    return load_config(folder.config, *overrides, private=private, stored=True)


def config_error(folder: RunFolder, error: UserError) -> UserError:
    """Report a stored config's error as damage, unless its method is just not installed."""
    cause = ":" if isinstance(error, UnknownMethodError) else " is damaged:"
    return UserError(f"{folder.config}{cause} {error}")


def save_config(folder: RunFolder, config: RunConfig) -> None:
    """Write the config's private keys under private/, and then the rest to config.yaml."""
    values = config.model_dump()
    if private := take_private_keys(values):
        folder.make_private()
        write_json(folder.private_config, private)
    else:
        folder.private_config.unlink(missing_ok=True)
    write_text(folder.config, to_yaml(values))
