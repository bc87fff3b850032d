"""Which optimizers have stepped, whether gradients wait for a step, and so whether an iteration is whole."""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from optstate.torch._recording.optimizers import OWN, KeptOptimizer, KeptWrapper, inner_optimizers, parameters_of
from optstate.torch._recording.script import Script, two_sessions

_thread = threading.local()
_watchers: "weakref.WeakKeyDictionary[Any, weakref.ref[Steps]]" = weakref.WeakKeyDictionary()


class Steps:
    """Sees the steps of a script's optimizers, and those of any other that steps while its loop runs."""

    def __init__(self, script: Script, before_first: Callable[[], None]) -> None:
        self.count = 0
        self.at_boundary = 0
        self.epoch = 0
        self.is_exclusive = False
        """A loop is in mid-iteration, so whatever steps belongs to it."""
        self._script, self._before_first = script, before_first
        self._reference = weakref.ref(self)
        self._keepers: dict[int, KeptOptimizer] = {}
        self._first_epochs: dict[str, int] = {}
        self._last_epochs: dict[str, int] = {}
        self._waiting: list[tuple[int, int]] = []
        self._left_over: list[tuple[int, int]] = []
        """The gradients of other optimizers that the last iteration with a step left behind."""
        self._hooks: list[Any] = []
        self._strangers: weakref.WeakSet[Any] = weakref.WeakSet()
        _thread.current = None  # A loop that the script has left without closing it is over.

    @property
    def stepped(self) -> bool:
        return self.count != self.at_boundary

    def watch(self, *, hooks: bool = True) -> None:
        """Makes this the loop of the thread, and has it told of the next step of any of its optimizers."""
        _install()
        _thread.current = self._reference
        self._keepers = {id(keeper.target): keeper for keeper in self._script.optimizers if keeper.target is not None}
        if not hooks:  # One of them is running.
            return
        self._drop_hooks()
        for keeper in self._keepers.values():
            if keeper.attached:
                _watchers[keeper.target] = self._reference
            if keeper.name != OWN:
                self._hooks.append(keeper.target.register_step_pre_hook(_Call(self._before_first)))

    def assume_stepped(self) -> None:
        """Takes it that the optimizers have stepped, when an iteration ends that began before they were watched."""
        self.count += 1
        for keeper in self._keepers.values():
            keeper.note_step()

    def end_iteration(self) -> None:
        _thread.current = self._reference
        if self.count != self.at_boundary:
            self.at_boundary, self._waiting = self.count, []
            self._left_over = self._pending() if len(self._keepers) > 1 else []
            if self._hooks:
                self._drop_hooks()
        else:
            pending = self._pending()
            self._waiting = [] if pending == self._left_over else pending

    @property
    def accumulating(self) -> bool:
        """The iteration that has just ended took no step, and left gradients for one."""
        return bool(self._waiting)

    def worked(self) -> bool:
        """Reports whether the current iteration has got as far as its backward pass."""
        return self.stepped or not self._keepers or self._pending() not in ([], self._waiting, self._left_over)

    def note(self, optimizer: Any) -> None:
        keeper = self._keepers.get(id(optimizer))
        if keeper is not None and keeper.target is optimizer:
            self._count(keeper, optimizer)
        elif not self.is_exclusive:  # It belongs to the loop only if a commit follows.
            self._strangers.add(optimizer)
        elif keeper := self._adopt(optimizer):
            self._count(keeper, optimizer)

    def adopt_strangers(self) -> None:
        """Takes in the optimizers that have stepped since the last commit in a loop of the script's own."""
        for optimizer in list(self._strangers) if self._strangers else ():
            self._strangers.discard(optimizer)
            if keeper := self._adopt(optimizer):
                self._count(keeper, optimizer)

    def _count(self, keeper: KeptOptimizer, optimizer: Any) -> None:
        self.count += 1
        keeper.note_step()
        if not keeper.has_stepped:
            keeper.has_stepped = True
            for stepped in self._script.of_kind(KeptWrapper):  # A scaler knows only the outermost wrapper.
                self._script.note_scaler(stepped.target)
        if not keeper.required:  # One that the script made for a single epoch need not be there in a rerun.
            is_lasting = self._first_epochs.setdefault(keeper.name, self.epoch) != self.epoch
            keeper.required = not keeper.late or is_lasting or self._has_taken_over(optimizer)
        self._last_epochs[keeper.name] = self.epoch

    def _has_taken_over(self, optimizer: Any) -> bool:
        """Reports whether an optimizer steps in place of an attached one, which a rerun would go back to."""
        resting = [k for k in self._script.optimizers if k.attached and self._last_epochs.get(k.name) != self.epoch]
        theirs = {id(p) for keeper in resting if keeper.target is not None for p in parameters_of(keeper.target)}
        return bool(theirs) and any(id(parameter) in theirs for parameter in parameters_of(optimizer))

    def _adopt(self, optimizer: Any) -> KeptOptimizer | None:
        if inner_optimizers(optimizer):
            return None
        known = self._script.keeper_of(optimizer)
        if not isinstance(known, KeptOptimizer):
            is_followed = optimizer in _watchers and _watchers[optimizer]() is not None
            resumes_itself = getattr(vars(optimizer).get("_engine"), "resumes", False)
            if (is_followed or resumes_itself) and self.is_exclusive:
                raise two_sessions()
            if is_followed or ("_engine" in vars(optimizer) and not self.is_exclusive):
                return None
            known = self._script.adopt(optimizer)
            if known is None:
                return None
            self._first_epochs.pop(known.name, None)
        self._keepers[id(optimizer)] = known
        return known

    def _pending(self) -> list[tuple[int, int]]:
        gradients = [keeper.pending_gradient() for keeper in self._keepers.values()]
        return [(id(gradient), gradient._version) for gradient in gradients if gradient is not None]

    def _drop_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()


class _Call:
    """A hook that does not keep its loop alive, and is left out of a compiled step."""

    def __init__(self, method: Callable[[], None]) -> None:
        self._method = weakref.WeakMethod(method)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, *_: Any) -> None:
        if method := self._method():
            method()


@functools.cache
def _install() -> None:
    register_optimizer_step_post_hook(torch.compiler.disable(_after_step))


def _after_step(optimizer: Any, *_: Any) -> None:
    current = reference() if (reference := getattr(_thread, "current", None)) else None
    if current is not None:
        current.note(optimizer)
        if id(optimizer) in current._keepers:
            return
    owner = reference() if (reference := _watchers.get(optimizer)) else None
    if owner is not None and owner is not current:
        owner.note(optimizer)
