"""What the strategies share: rounds that commit to a session, and a `start` that continues them."""

import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from math import isfinite
from typing import Any, ClassVar, Self

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, Result

from optstate._client import Client
from optstate._session import Session
from optstate.errors import Error, InvalidArgument, ResumeMismatch, SessionNotFound, Unsupported
from optstate.flower._buffers import Patterns
from optstate.flower._mean import Update, weighted_mean
from optstate.flower._mixins import Mixins, update_towards
from optstate.flower._model import Model
from optstate.flower._privacy import Privacy, check_resume, refuse_wrappers
from optstate.flower._progress import Progress
from optstate.flower._replies import Replies, Sent

_log = logging.getLogger("flwr")
_STORAGE = ("override", "durability", "keep_bytes", "keep_snapshots", "keep_every", "keep_best")
_MAX_METRICS = 64
_MAX_METRIC_NAME = 128


class Durable(FedAvg):
    """Takes Flower's arguments, and these:

    Args:
        client: From `optstate.connect` or `optstate.local`.
        resume: Continue the session if it exists.
        buffers: The names of the arrays to average apart from the rule, in which * stands for any text. By default
            the running statistics. Integer and boolean arrays are always buffers.
        noise_multiplier, clipping_norm: Together they make the run differentially private.
        options: override, durability, keep_bytes, keep_snapshots, keep_every and keep_best, as in `Client.create`.
    """

    _rule: ClassVar[str]
    _original: ClassVar[type]
    """The strategy of Flower's whose step the rule takes."""
    _mixins: Mixins

    def __new__(cls, *args: Any, **options: Any) -> Self:
        # Not in __init__, which a mixin that is listed first would never reach.
        strategy = super().__new__(cls)
        strategy._mixins = Mixins(cls, Durable, cls._original)
        return strategy

    def __init__(
        self,
        *args: Any,
        client: Client,
        session: str,
        resume: bool = False,
        buffers: Patterns = None,
        noise_multiplier: float | None = None,
        clipping_norm: float | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(client, Client):
            raise InvalidArgument(f"client is {client!r}; give the result of optstate.connect or optstate.local")
        self._storage = {"resume": resume} | {name: options.pop(name) for name in _STORAGE if name in options}
        self._privacy = Privacy.read(noise_multiplier, clipping_norm, self._storage.get("durability"))
        self._aggregator = self._mixins.aggregator
        if self._privacy and self._aggregator:
            raise Unsupported(
                f"a private run cannot aggregate with {self._aggregator.__name__}: the noise is sized for the mean"
            )
        for_mixins = self._mixins.take_arguments(options)
        super().__init__(*args, **options)
        self._mixins.initialize(self, for_mixins)
        self._client, self._name, self._buffers = client, session, buffers
        self._opened: Model | None = None

    @property
    def session(self) -> Session:
        """The session, for its moments, history, checkpoints and export."""
        return self._model.session

    @property
    def round(self) -> int:
        """The last round that was trained. `session.step_count` leaves out those that had no replies."""
        return Progress.of(self.session).round

    @property
    def noised_rounds(self) -> int:
        """The private rounds that this run has released, also those that a rewind has undone."""
        return self.session.info().noised_steps

    def open(self, initial_arrays: ArrayRecord) -> ArrayRecord:
        """Creates or resumes the session, and returns the arrays for round `round` + 1. `start` calls it."""
        options = {"rule": self._rule, **self._hyperparameters(), **self._storage}
        if self._privacy:
            options["extra"] = Progress(privacy=self._privacy).extra()
        if self._storage["resume"]:
            self._check_stored()
        self._opened = Model(self._client, self._name, initial_arrays, self._buffers, options)
        return self._opened.record()

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
    ) -> Result:
        """Runs those of the `num_rounds` rounds that are not done. The result also has the earlier ones' metrics."""
        arrays = self.open(initial_arrays)
        progress = Progress.of(self.session)
        self._introduce(progress, num_rounds)
        result = progress.result(arrays)
        train_config = ConfigRecord() if train_config is None else train_config
        evaluate_config = ConfigRecord() if evaluate_config is None else evaluate_config

        def train(number: int) -> dict[str, MetricRecord | None]:
            _log.info("[ROUND %d/%d]", number, num_rounds)
            messages = self.configure_train(number, result.arrays, train_config, grid)
            trained, metrics = self.aggregate_train(number, grid.send_and_receive(messages, timeout=timeout))
            if trained is not None:
                self._model.honour(trained)
                result.arrays = trained
            return {"train_metrics_clientapp": metrics}

        def evaluate(number: int) -> dict[str, MetricRecord | None]:
            federated = None
            if number:  # Round 0 is the initial model, which only the ServerApp evaluates.
                messages = self.configure_evaluate(number, result.arrays, evaluate_config, grid)
                federated = self.aggregate_evaluate(number, grid.send_and_receive(messages, timeout=timeout))
            central = evaluate_fn(number, result.arrays) if evaluate_fn else None
            return {"evaluate_metrics_clientapp": federated, "evaluate_metrics_serverapp": central}

        for number in range(progress.round + progress.evaluated, num_rounds + 1):
            records = (train(number) if number > progress.round else {}) | evaluate(number)
            self.session.amend(extra=Progress.of(self.session).after(number, evaluated=True, **records).extra())
            for kind, record in records.items():
                if record is not None:
                    _log.info("\t└──> %s: %s", kind, record)
                    getattr(result, kind)[number] = record
        _log.info("Finished %d rounds:\n%s", num_rounds, result)
        return result

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        refuse_wrappers()
        if self._opened is None:  # A wrapper or the caller's own loop stands in for `start`.
            self.open(arrays)
            if self.round:
                last, self._opened = self.round, None
                raise ResumeMismatch(
                    f"session {self._name!r} has trained round {last}, but these arrays did not come from it; resume "
                    "through this strategy's own start(), or its open() in a loop of your own, and not a wrapper's"
                )
        self._progress_before(server_round)
        self._model.honour(arrays)
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Commits the round: one step of the rule or, if no node replied, only the round's number."""
        refuse_wrappers()
        progress = self._progress_before(server_round)
        sent = self._model.sent()
        screened = Replies(server_round, replies, self.weighted_by_key, sent)
        update, metrics = self._combine(server_round, screened, sent)
        if update is None:
            self.session.amend(extra=progress.after(server_round, evaluated=False).extra())
            return None, None
        recorded = {"replies": len(screened.contributions)} | _scalars(metrics)
        hyperparameters = self._hyperparameters()
        hyperparameters["lr"] *= self._rate_factor(server_round)
        self.session.step(
            update.gradients,
            buffers=update.buffers,
            extra=progress.after(server_round, evaluated=False, train_metrics_clientapp=metrics).extra(),
            metrics={"round": server_round} | (vars(self._privacy) if self._privacy else recorded),
            noised=self._privacy is not None,
            **hyperparameters,
        )
        return self._model.record(), metrics

    def _combine(self, server_round: int, replies: Replies, sent: Sent) -> tuple[Update | None, MetricRecord | None]:
        if not replies.contributions:
            self._check_and_log_replies(replies.failed, is_train=True)
            return None, None
        if self._aggregator:
            replies.check_parameters()
            messages = [contribution.message for contribution in replies.contributions]
            aggregate, metrics = self._aggregator.aggregate_train(self, server_round, messages + replies.failed)
            return None if aggregate is None else update_towards(aggregate, sent), metrics
        if self._privacy:
            update = self._privacy.noised_mean(replies, sent, self._model.variances)
        else:
            update = weighted_mean(replies, sent)
        messages = [contribution.message for contribution in replies.contributions]
        self._check_and_log_replies(messages + replies.failed, is_train=True)
        return update, self.train_metrics_aggr_fn([message.content for message in messages], self.weighted_by_key)

    def _hyperparameters(self) -> dict[str, Any]:
        """Reads Flower's attributes, which a subclass may change from round to round."""
        raise NotImplementedError

    def _rate_factor(self, server_round: int) -> float:
        return 1.0

    @property
    def _model(self) -> Model:
        if self._opened is None:
            raise Error(f"session {self._name!r} is not open yet; call start() or open()")
        return self._opened

    def _check_stored(self) -> None:
        """Refuses a session before an override can change it."""
        with suppress(SessionNotFound), self._client.open(self._name) as stored:
            override = bool(self._storage.get("override"))
            check_resume(self._name, Progress.of(stored).privacy, self._privacy, override=override)

    def _progress_before(self, server_round: int) -> Progress:
        progress = Progress.of(self.session)
        if server_round <= progress.round:
            raise ResumeMismatch(
                f"session {self._name!r} has trained round {progress.round}, so round {server_round} cannot follow"
            )
        return replace(progress, privacy=self._privacy)

    def _introduce(self, progress: Progress, num_rounds: int) -> None:
        if progress.round > num_rounds:
            raise ResumeMismatch(
                f"session {self._name!r} has trained {progress.round} rounds, but num_rounds, the total, is "
                f"{num_rounds}; raise it, rewind the session, or choose another name"
            )
        _log.info(
            "%s in optstate session %r, after round %d of %d:",
            type(self).__name__,
            self._name,
            progress.round,
            num_rounds,
        )
        self.summary()
        if progress.forgotten:
            _log.warning("The result lacks metrics before round %d: a session keeps the last 1 MiB", progress.forgotten)


def _scalars(metrics: MetricRecord | None) -> dict[str, float]:
    """Returns the metrics that fit in a step's summary, beside our two. The harness state has them all."""
    fitting = (
        (name, value)
        for name, value in (metrics or {}).items()
        if isinstance(value, int | float) and isfinite(value) and 0 < len(name.encode()) <= _MAX_METRIC_NAME
    )
    return dict(islice(fitting, _MAX_METRICS - 2))
