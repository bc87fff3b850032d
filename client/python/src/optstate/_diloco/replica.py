"""One worker's way through the rounds.

The session's step s takes fragment s mod F. A fragment is packed when it is due, travels, and lands `overlap` inner
steps later. Only steps decide that, never the time of the answer. At most one fragment is under way.

Under a Run, a fragment is packed at the end of the script's iteration, and leaves once the Run has saved the
worker with it. So whatever the session has counted, the saved worker knows of.
"""

import logging
import time
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np

from optstate import errors
from optstate._arrays import Array
from optstate._blocks import Blocks, quantize
from optstate._diloco.flight import Flight, Parcel
from optstate._diloco.model import Model
from optstate._diloco.place import Place, read_worker, write_worker
from optstate._diloco.plan import Plan
from optstate._records import Takeover
from optstate._round_records import Round
from optstate._saves.companion import Accompanied
from optstate._worker import Worker

_log = logging.getLogger("optstate")


class Replica:
    """Every process of a worker makes the same calls, and only the first has a session. It is a Run's Companion."""

    def __init__(self, model: Model, plan: Plan, on_wait: Callable[[Round], object] | None) -> None:
        self.model, self.plan, self.on_wait = model, plan, on_wait
        self.run: Accompanied | None = None
        self.place = Place()
        self.takeover: Takeover | None = None
        self.start: Mapping[str, Array] = {}
        """The session's weights at `place`."""
        self.is_untouched = False
        """The model has just taken the session's weights whole, and must still hold them at its next step."""
        self._session: Worker | None = None
        self._residuals: dict[str, Any] = {}
        self._parcel: Parcel | None = None
        self._unanswered: Parcel | None = None
        self._flight: Flight[Parcel | None] | None = None
        self._launched = self._in_iteration = False
        self._clock = self._clock_if_landed = time.monotonic()

    @property
    def session(self) -> Worker:
        if self._session is None:
            raise errors.Error("only the worker's first rank holds the session")
        return self._session

    @property
    def fragment(self) -> int:
        return self.place.step % self.plan.fragments

    def join(self, open_session: Callable[[], Worker], run: Accompanied | None) -> None:
        """Gives the model the session's weights, or lets a Run go on with the worker that it has kept."""

        def lead() -> tuple[Takeover | None, int]:
            self._session = session = open_session()
            if len(session.fragments) != self.plan.fragments:
                raise errors.ResumeMismatch(
                    f"session {session.name!r} has fragments={len(session.fragments)}, not {self.plan.fragments}"
                )
            return session.takeover, session.step_count

        self.run = run
        try:
            self.takeover, self.place.step = self.model.lead(lead)
            if run:
                run._accompany(self)
            else:
                self.begin()
        except BaseException:  # The caller gets no worker to close, and rounds would wait for this one.
            self.close(waits=False)
            raise

    def begin(self) -> None:
        """Starts afresh from the weights that the session's handle has."""
        self.place = Place()
        self._move(lambda: None)
        self.place.counted, self.is_untouched = None, True

    def reload(self) -> None:
        was_untouched = self.is_untouched
        self.model.lead(self._catch_up)
        self._launched, self.place.packed_at = False, None
        self.begin()
        self.is_untouched = was_untouched  # Later on, a script may mean to edit what it has reloaded.

    def count_step(self) -> None:
        """Follows an inner step."""
        self._check_begun()
        place = self.place
        if self.run and self._in_iteration and place.due:
            raise errors.Unsupported(
                "a contribution is due, but it leaves only at the end of one of the Run's iterations; take each step "
                "in the Run's batches(), steps() or cycle(), or call its commit() after it"
            )
        self._in_iteration = True
        place.steps += 1
        place.ages = [age + 1 for age in place.ages]
        if place.packed_at is not None and place.steps >= place.packed_at + self.plan.overlap:
            self._land()
        if self.place.packed_at is None:
            self.place.due = self._is_due()
        if not self.run:
            self.end_iteration()

    def sync(self) -> None:
        self._check_begun()
        self.place.finishing = True
        if not (self.run and self._in_iteration):
            self.end_iteration()

    def end_iteration(self) -> None:
        """Sends what is due, and waits for it unless it is to overlap with the next steps."""
        self._in_iteration = False
        while self.place.due or self.place.finishing or self.place.packed_at is not None:
            waits = self.place.finishing or not self.plan.overlap
            if not self._launched:
                self._launch(background=not waits)
            if not waits:
                return
            self._land()

    def close(self, *, waits: bool) -> None:
        """Leaves. With `waits`, a fragment that is under way lands first."""
        try:
            if waits and self._launched:
                self._land()
        finally:
            self._launched, self.place.packed_at = False, None
            if self._session:
                self._session.close()

    def state(self) -> dict[str, Any]:
        """Returns all that a Run must keep of the worker, beside the model."""
        return write_worker(self.place, self._residuals, self._parcel)

    def resume(self, state: Mapping[str, Any]) -> None:
        """Goes on from a `state`, with the model as it was then."""

        def lead() -> tuple[Place, bool] | None:
            if self._flight:
                self._catch_up()
            if not state:
                return None
            place, self._residuals, self._parcel = read_worker(state, self.model)
            self.start, self._unanswered = self.session.probe, self._parcel
            if len(place.ages) != self.plan.fragments:  # The Run was with another session, and none of this fits.
                self._parcel = self._unanswered = None
                return None
            return place, (self.session.step_count, self.session.timeline) != (place.step, place.timeline)

        found = self.model.lead(lead)
        if found is None:
            self.begin()
            return
        self.place, has_moved = found
        self.is_untouched = False
        self._launched, self._clock = False, time.monotonic()
        if has_moved and self.place.packed_at is None:
            self._move(lambda: None)
        self.end_iteration()

    def _check_begun(self) -> None:
        if not self.place.timeline:
            raise errors.Error("the Run has yet to resume this worker; train and sync only once its loop has begun")

    def _catch_up(self) -> None:
        if self._flight:
            self._flight.abandon(self.session.interrupt)
        self._flight = self._parcel = None
        self.session.refresh()

    def _is_due(self) -> bool:
        def ask() -> bool:
            return self.plan.is_due(self.fragment, self.place.steps, time.monotonic() - self._clock)

        return self.model.lead(ask) if self.plan.seconds else ask()  # Each process has its own clock.

    def _launch(self, *, background: bool) -> None:
        place, durable = self.place, None
        self._clock_if_landed = time.monotonic()
        try:
            if place.packed_at is None:  # Otherwise the Run has brought it back.
                self.model.lead(self._pack)
                place.packed_at, place.due, place.metrics = place.steps, False, {}
                durable = self.run._save_now() if self.run else None
            if parcel := self._parcel:
                self._flight = Flight(lambda: self._exchange(parcel, place, durable), background=background)
            self._launched = True
        except BaseException:
            self._turn_back()
            raise

    def _pack(self) -> None:
        place, session, model = self.place, self.session, self.model
        model.check_shares(self.start.keys(), session.name)
        names = session.fragments[self.fragment]
        start = {name: self.start[name] for name in names if name in self.start}
        gradients: dict[str, Array | Blocks] = {}
        residuals = {}
        for name, difference in model.differences(start, on_host=not session.quantized_as):
            if session.quantized_as and start[name].dtype == np.float32 and start[name].size:
                if name in self._residuals:
                    difference += self._residuals[name]
                gradients[name], residuals[name] = quantize(difference, session.quantized_as, model.xp, model.to_host)
            else:
                gradients[name] = model.to_host(difference)
        changes = {name: value for name, value in place.outer.items() if value != place.sessions_outer.get(name)}
        weight = self.plan.weight_of(place.ages[self.fragment])
        buffers, extra = model.buffer_values(set(names)), deepcopy(place.extra)
        self._parcel = Parcel(gradients, buffers, residuals, weight, place.steps, place.metrics, extra, changes)

    def _exchange(self, parcel: Parcel, place: Place, durable: Callable[[], object] | None) -> Parcel | None:
        """Returns the parcel that counted, if one did."""
        session = self.session
        if durable:
            durable()
        if (session.step_count, session.timeline) == (place.step, place.timeline):
            self._unanswered = parcel
            result = session.step(
                parcel.gradients,  # type: ignore[arg-type]
                buffers=parcel.buffers,
                weight=parcel.weight,
                inner_steps=parcel.inner_steps,
                extra=parcel.extra,
                metrics=parcel.metrics,
                on_wait=self.on_wait,
                **parcel.changes,
            )
            if result.outcome == "late":
                self._log_late(parcel, place)
            return None if result.late else parcel
        # The session has moved. If an earlier try was broken off, the handle has joined again to learn its fate.
        if self._unanswered and session.timeline == place.timeline and session.counted_step > place.step:
            return self._unanswered
        self._log_late(parcel, place)
        return None

    def _log_late(self, parcel: Parcel, place: Place) -> None:
        session, fragments = self.session, self.plan.fragments
        warning = "worker %r was late for round %d, so its %d steps did not count; it continues after round %d"
        rounds = (place.step // fragments + 1, parcel.inner_steps, session.step_count // fragments)
        _log.warning(warning, session.worker, *rounds)

    def _land(self) -> None:
        began = time.monotonic()
        try:
            self._move(lambda: self._flight.result() if self._flight else None)
        except BaseException:
            if not (self._flight and self._flight.can_succeed):
                self._turn_back()
            raise
        self._clock = self._clock_if_landed + time.monotonic() - began  # Waiting is not training.

    def _turn_back(self) -> None:
        """Forgets a contribution that failed. The next step finds its fragment due, and packs it anew."""
        if self._parcel:
            self.place.metrics = self._parcel.metrics | self.place.metrics
        self._flight, self._parcel, self._launched = None, None, False
        self.place.packed_at, self.place.due, self.place.finishing = None, False, False

    def _move(self, outcome: Callable[[], Parcel | None]) -> None:
        """Waits for the parcel that counted, if any, and gives the model what has changed in the session."""

        def lead() -> tuple[Place, list[str]]:
            counted = outcome()
            place, fragments = self._next_place(counted)
            session = self.session
            names = [name for fragment in fragments for name in session.fragments[fragment]]
            values = {**session.probe, **session.buffers}
            own = counted.gradients if counted and self.plan.mix and place.timeline == self.place.timeline else {}
            mixed = self.model.mixed({name: values[name] for name in own}, self.plan.mix)
            arrays = {name: values[name] for name in names if name not in mixed}
            residuals = self._residuals | (counted.residuals if counted else {})
            residuals = residuals if place.timeline == self.place.timeline else {}

            def adopt() -> None:
                self.model.write(arrays, mixed)
                self.start, self._residuals, self._unanswered = session.probe, residuals, None
                self._arrive(place)

            try:
                adopt()
            except KeyboardInterrupt:  # It must not leave a model that is part local and part global.
                adopt()
                raise
            return place, names

        place, names = self.model.lead(lead)
        self._arrive(place)
        self.model.share(names)

    def _arrive(self, place: Place) -> None:
        self.place, self._parcel, self._flight, self._launched = place, None, None, False
        self._clock = time.monotonic()

    def _next_place(self, counted: Parcel | None) -> tuple[Place, list[int]]:
        """Returns the place at the session's position, and the fragments that have changed on the way there."""
        before, session, count = self.place, self.session, self.plan.fragments
        moved = session.step_count - before.step if session.timeline == before.timeline else count + 1
        changed = [(before.step + index) % count for index in range(min(max(moved, 1), count))]
        overlapped = 0 if before.packed_at is None else before.steps - before.packed_at
        ages = [0 if fragment in changed else before.ages[fragment] for fragment in range(count)]
        if counted:
            ages[self.fragment] = overlapped
        outer = dict(session.groups[0])
        # What the script has changed since the parcel was packed goes with the next.
        packed = before.sessions_outer | self._parcel.changes if self._parcel else before.outer
        wished = {name: value for name, value in before.outer.items() if value != packed.get(name)}
        place = replace(
            before,
            step=session.step_count,
            timeline=session.timeline,
            steps=overlapped,
            ages=ages,
            due=False,
            packed_at=None,
            finishing=before.finishing and moved == 1 and session.step_count % count != 0,
            sessions_outer=outer,
            outer=outer | wished,
            extra=before.extra if counted else session.extra,
            counted=counted is not None,
        )
        return place, changed
