"""`paceline serve`: starts the cluster, watches over it, and stops it on a signal."""

import contextlib
import shutil
import signal
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from actors.api.listener import reserve_port
from actors.common import ray_compat
from actors.config.settings import StartupError
from actors.gateway.key_files import faults_in_keys
from actors.gateway.request_log import check_writable
from cluster.config import Config, ConfigError
from cluster.launch import events
from cluster.launch.config_watch import ConfigWatch
from cluster.launch.download import fetch_model
from cluster.launch.driver_process import DriverProcess
from cluster.launch.flag_check import FlagCheck
from cluster.launch.private_ray import new_ray_folder
from cluster.launch.screen import Screen

POLL_S = 0.25


class Launch:
    """Ctrl-C stops the cluster at once. SIGTERM first lets the open requests finish."""

    def __init__(
        self,
        config: Config,
        name: str,
        ray_address: str | None,
        verbose: bool,
        file: Path | None = None,
    ) -> None:
        """`file` is where `config` came from."""
        self._watch = ConfigWatch(file, config) if file else None
        self._config = config
        self._name = name
        self._ray_address = ray_address
        self._verbose = verbose
        self._log_name = "the output above"

    def run(self) -> None:
        config = self._config
        assert config.port is not None
        if config.request_log is not None:
            check_writable(Path(config.request_log))
        if self._ray_address is None:  # A joined Ray's actors have variables of their own.
            _check_keys(config)
        models = config.each_model().values()
        with reserve_port(config.host, config.port), FlagCheck(config.model_dump()) as flag_check:
            flag_check.raise_if_failed()
            if self._ray_address is None:
                for model in models:
                    fetch_model(model)
            _interrupt_on_stop_signals()
            with self._logs() as (log, ray_folder), Screen(self._verbose) as screen:
                screen.show_stage("Joining Ray" if self._ray_address else "Starting Ray")
                plan = events.LaunchPlan(config, self._name, self._ray_address, ray_folder)
                with DriverProcess(plan, log) as driver:
                    try:
                        self._supervise(driver, flag_check, screen)
                    finally:
                        # A second Ctrl-C must not leave the clean-up half done.
                        for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                            signal.signal(stop, signal.SIG_IGN)

    def _supervise(self, driver: DriverProcess, flag_check: FlagCheck, screen: Screen) -> None:
        sigterm_came = False

        def note_sigterm(*_: object) -> None:
            nonlocal sigterm_came
            sigterm_came = True
            signal.signal(signal.SIGTERM, signal.default_int_handler)

        while True:
            flag_check.raise_if_failed()
            match driver.receive(POLL_S):
                case events.StageBegan(description):
                    screen.show_stage(description)
                case events.StillWaiting(parts):
                    screen.show_stage(f"Waiting for {parts}. The log is in {self._log_name}")
                case events.Serving(cluster):
                    signal.signal(signal.SIGTERM, note_sigterm)
                    screen.show_summary(self._config, cluster, self._log_name)
                case events.RequestsFinished():
                    return
            try:
                if self._watch and (changed := self._watch.changed()):
                    driver.send(events.Redeploy(changed))
                    screen.note("The adapters and aliases are now as in the file.")
            except ConfigError as error:
                screen.note(f"The adapters and aliases stay as they are: {error}")
            if sigterm_came:
                sigterm_came = False
                screen.show_stage("Finishing the open requests")
                driver.send(events.FinishRequests())

    @contextlib.contextmanager
    def _logs(self) -> Iterator[tuple[IO[bytes] | None, Path]]:
        """Makes the log file and a private Ray's folder. A failure keeps both, and names them."""
        with contextlib.ExitStack() as stack:
            log = None
            if not self._verbose:
                log = stack.enter_context(
                    tempfile.NamedTemporaryFile(prefix="paceline-", suffix=".log", delete=False)
                )
                self._log_name = log.name
            ray_folder, keep_folder = new_ray_folder(), False
            try:
                yield log, ray_folder
            except StartupError as error:
                ray_logs = ray_folder / ray_compat.LOGS_FOLDER
                keep_folder = ray_logs.exists()
                also = f", and Ray's own logs are in {ray_logs}" if keep_folder else ""
                raise StartupError(f"{error}\nMore is in {self._log_name}{also}.") from None
            finally:
                if not keep_folder:
                    shutil.rmtree(ray_folder, ignore_errors=True)


def _check_keys(config: Config) -> None:
    """A gateway would start without the bad entries, but here someone is at hand to mend them."""
    faults = faults_in_keys(config.api_keys, config.api_keys_file, config.targets.class_names)
    if fatal := [str(fault) for fault in faults if not fault.may_wait]:
        raise StartupError("\n".join(fatal))


def _interrupt_on_stop_signals() -> None:
    # A shell starts its background jobs with SIGINT ignored, so that one is set here too.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # `nohup` ignores it on purpose.
        signal.signal(signal.SIGHUP, signal.default_int_handler)
