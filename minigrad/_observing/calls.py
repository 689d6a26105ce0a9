"""What a call reads and changes, where no instructions of its own will show that.

A Python function is observed as it runs. Native and trusted code is taken to read all of its
arguments, unless it is one of the built-ins whose exact reach is written down here.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
import re
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from minigrad import _C, _recording
from minigrad._observing import callables, places, trust
from minigrad._observing.attributes import Attributes
from minigrad._observing.places import (
    ARRAY,
    ATTRIBUTE,
    CONTAINER,
    INHERITED,
    MISSING,
    NATIVE,
    TENSOR,
    is_native,
    sort_of,
)
from minigrad._observing.state import wrapped_by
from minigrad._observing.trust import names
from minigrad._observing.values import Args, Keywords
from minigrad._recording.live import pinned
from minigrad._tensor import typed

# They make a tensor of an array, and so need none of its values yet.
_TAKE_ARRAYS = names("""
    as_tensor from_numpy tensor
""")
_RLOCK = type(threading.RLock())


@dataclasses.dataclass
class _CachedCall:
    caller: types.FrameType
    function: Any
    again: Callable[[], Any]
    progress: tuple[int, int]
    info: Any
    returned: bool = False


class Calls(Attributes):
    def __init__(self) -> None:
        super().__init__()
        self.cached_calls: list[_CachedCall] = []  # that have yet to return

    def call(self, function: Any, args: Args, keywords: Keywords) -> bool:
        """Note what the call will do. False if Python code will show that, and gets its result."""
        cls = type(function)
        if cls is types.FunctionType:
            if function is _recording.enter or callables.standing(function) is not trust.TRUSTED:
                return False
            return self._call_trusted(function, args, keywords)
        if cls is types.MethodType:
            return self.call(function.__func__, (function.__self__, *args), keywords)
        if cls in callables.METHOD_DESCRIPTORS:
            if args:
                self._call_method(
                    function.__objclass__, function.__name__, args[0], args[1:], keywords
                )
            return function.__name__ not in ("__getitem__", "__getattribute__")
        if cls in callables.BOUND_NATIVES:
            return self._call_native(function, args, keywords)
        if issubclass(cls, type):
            return self._construct(function, args, keywords)
        if cls is functools.partial:
            return self.call(function.func, (*function.args, *args), function.keywords | keywords)
        if cls is operator.attrgetter and len(args) == 1:
            return self._get_attributes(args[0], function.__reduce__()[1])
        if cls is places.CACHE:
            return self._call_cached(function, args, keywords)
        if isinstance(method := places.read(cls, INHERITED, "__call__"), types.FunctionType):
            if callables.standing(method) is trust.TRUSTED and wrapped_by(function) is not None:
                return self.call(wrapped_by(function), args, keywords)
            return self.call(method, (function, *args), keywords)
        if isinstance(method, staticmethod) or cls is staticmethod:
            return self.call((function if cls is staticmethod else method).__func__, args, keywords)
        if cls is weakref.ref and self.state.step_of(function) is not None:
            if not self.is_in_our_code():  # the guards would keep its object alive
                self._refuse_object(function)
            self.state.constant(function())
        elif callables.is_harmless(function, self.state):
            self._use_all(args, keywords)
        elif method is not MISSING and cls is not weakref.ref:
            self._refuse_call(callables.name_of(function))
        return True

    def _get_attributes(self, value: Any, paths: tuple[str, ...]) -> bool:
        for path in paths:
            holder, *rest = value, *path.split(".")
            for name in rest:
                if holder is MISSING:  # code would have to run to find it
                    self._refuse_call("attrgetter")
                self.attribute(holder, name)
                own = places.read(holder, places.ATTRIBUTE, "__dict__")
                holder = own.get(name, MISSING) if type(own) is dict else MISSING
        return True

    def _use_all(self, args: Args, keywords: Keywords, takes_arrays: bool = False) -> None:
        for value in (*args, *keywords.values()):
            if not (takes_arrays and type(value) is np.ndarray and value.ndim):
                self.use(value, may_call=True)

    def _call_trusted(self, function: types.FunctionType, args: Args, keywords: Keywords) -> bool:
        inner = wrapped_by(function)
        if inner is not None and not (
            isinstance(inner, types.FunctionType) and callables.standing(inner) is trust.TRUSTED
        ):
            return self.call(inner, args, keywords)  # a decorator, such as no_grad()
        module = function.__globals__.get("__name__")
        if not callables.is_computing(function):
            self._refuse_call(function.__qualname__)
        elif module == "importlib":
            self._refuse_call("importlib." + function.__name__)
        elif module not in ("abc", "typing"):
            converts = module == typed.__name__ or function.__name__ in _TAKE_ARRAYS
            self._use_all(args, keywords, trust.is_ours(module) and converts)
        return True

    def _construct(self, cls: type, args: Args, keywords: Keywords) -> bool:
        if isinstance(places.read(type(cls), INHERITED, "__call__"), types.FunctionType):
            return self.call(places.read(type(cls), INHERITED, "__call__"), (cls, *args), keywords)
        if cls is type or cls is super:
            if len(args) == 3:
                self._refuse_call("type")
            elif args and sort_of(args[0]) == places.NUMBER and not self.is_in_our_code():
                self.refuse("it asks for the type of a number that varies. Use isinstance()")
            return False
        if cls.__module__ == "builtins" and cls.__name__ in callables.LISTING_BUILT_INS:
            for value in args:
                self.list_items(value)
            return True
        makers = [places.read(cls, INHERITED, name) for name in ("__new__", "__init__")]
        makers = [getattr(maker, "__func__", maker) for maker in makers]
        in_python = [maker for maker in makers if isinstance(maker, types.FunctionType)]
        if not callables.may_construct(cls):
            self._refuse_call(cls.__name__)
        elif not in_python or any(
            callables.standing(callables.innermost(m)) is trust.TRUSTED for m in in_python
        ):
            self._use_all(
                args, keywords, trust.is_ours(cls.__module__) and issubclass(cls, _C.Tensor)
            )
        return True

    def _call_cached(self, function: Any, args: Args, keywords: Keywords) -> bool:
        """A miss is observed like any call. Each replay then asks the cache for the same result."""
        args, keywords = tuple(map(pinned, args)), {k: pinned(v) for k, v in keywords.items()}
        for value in (*args, *keywords.values()):
            self._key(value)
        if function.cache_parameters()["maxsize"] != 0:
            again = functools.partial(function, *args, **keywords)
            self.cached_calls.append(
                _CachedCall(self.frame, function, again, self._progress(), function.cache_info())
            )
        return False

    def _progress(self) -> tuple[int, int]:
        return self.state.clock(), self.state.write_count

    def vet_cached_result(self, value: Any) -> None:
        """The cache must keep nothing of the trace. An eager call fills it for the next trace."""
        call = self.cached_calls[-1]
        call.returned = True
        if not places.is_plain(value) or call.progress != self._progress():
            function, size = call.function, call.function.cache_info().misses
            self._require(lambda: function.cache_info().misses, size)
            self.refuse(f"the cache of {callables.name_of(function)}() is empty. Call it before")

    def finish_cached_call(self) -> None:
        call = self.cached_calls[-1]
        if call.caller is self.frame:
            self.cached_calls.pop()
            if (
                call.info == call.function.cache_info()._replace(misses=call.info.misses)
                and not call.returned
            ):
                self._refuse_call(callables.name_of(call.function))  # it has raised
            with _recording.using(None):
                result = call.again()
            self.state.constant(result, f"{callables.name_of(call.function)}()")
            self._require(call.again, result)

    def _call_native(self, function: Any, args: Args, keywords: Keywords) -> bool:
        owner, name = function.__self__, function.__name__
        module = getattr(function, "__module__", None)
        if trust.is_ours(module) or owner is None or isinstance(owner, types.ModuleType):
            if module == "builtins" and hasattr(self, f"_built_in_{name}") and args:
                return bool(getattr(self, f"_built_in_{name}")(*args))
            if module == "builtins" and name in callables.LISTING_BUILT_INS and len(args) == 1:
                self.list_items(args[0])
            elif module == "builtins" and name in callables.BLIND_BUILT_INS:
                for classes in args[1:]:
                    self.use(classes)
                    if getattr(classes, "_is_protocol", False):
                        self.list_items(self.state.attributes_of(args[0]))
            elif module == "_operator" and name in ("iadd", "isub", "imul") and len(args) == 2:
                self.special(args[0], f"__{name}__", args[1])
                self._use_all(args, keywords)
            elif (module, name) == ("_collections", "_count_elements"):  # of a Counter
                self.state.rearrange(args[0])
                self._use_all(args, keywords)
            elif trust.is_pure(module, name) or name == "maketrans":
                self.state.note_data_read(name == "is_grad_enabled")
                self._use_all(args, keywords)
            else:
                self._refuse_call(callables.name_of(function))
        elif isinstance(owner, type) and name in vars(owner) | vars(places.native_base(owner)):
            if not callables.may_construct(owner):  # as in dict.fromkeys() and datetime.now()
                self._refuse_call(callables.name_of(function))
            for value in args:
                self.list_items(value) if name == "__new__" else self.use(value)
        else:
            base = next(cls for cls in type(owner).__mro__ if name in vars(cls) and is_native(cls))
            self._call_method(base, name, owner, args, keywords)
        return True

    def _call_method(
        self, base: type, name: str, owner: Any, args: Args, keywords: Keywords
    ) -> None:
        """`base` is the native class that defines it."""
        sort = sort_of(owner)
        if name in ("__getattribute__", "__setattr__", "__delattr__") and args:
            return (
                self.attribute(owner, *args) if name[2] == "g" else self.set_attribute(owner, *args)
            )
        if base is str and name.startswith("format") and re.search(r"\{[^{}:!]*\.", owner):
            return self.refuse("str.format() reads attributes unseen. Use an f-string")
        if sort == TENSOR:
            return self._use_all(args, keywords, name in ("__getitem__", "__setitem__"))
        if base is object or base is type:
            if name in ("__reduce_ex__", "__reduce__", "__getstate__", "__dir__"):
                self.list_items(owner)
                self.list_items(self.state.attributes_of(owner))
                for slot in places.slots_of(type(owner)):
                    self.attribute(owner, slot)
            return
        if sort == CONTAINER:
            return self._on_container(owner, name, args, keywords)
        if type(owner) is types.MappingProxyType and isinstance(self._behind(owner), dict):
            return self._on_container(self._behind(owner), name, args, keywords)
        if base is _RLOCK and self.frame.f_globals.get("__name__") == "functools":
            return  # of a cached_property
        if sort == ARRAY and name == "__len__":
            self.state.read(owner, ATTRIBUTE, "shape")
        elif sort == ARRAY and not trust.is_numpys("numpy", name):
            self._refuse_call(f"ndarray.{name}")
        elif (
            sort == NATIVE
            and self.state.step_of(owner) is None
            and not callables.has_no_effects(base)
        ):
            self._refuse_call(f"{base.__name__}.{name}")
        elif sort == NATIVE and self.state.step_of(owner) is not None and name != "__next__":
            self._refuse_call(f"{type(owner).__name__}.{name}")
        else:
            self.use(owner)
            self._use_all(args, keywords)

    def _built_in_getattr(self, value: Any, name: Any = None, *_: Any) -> None:
        if isinstance(name, str):
            self.attribute(value, name)

    _built_in_hasattr = _built_in_getattr

    def _built_in_setattr(self, value: Any, *rest: Any) -> None:
        self.special(value, "__setattr__", *rest)

    def _built_in_delattr(self, value: Any, *rest: Any) -> None:
        self.special(value, "__delattr__", *rest)

    def _built_in_vars(self, value: Any) -> None:
        if isinstance(value, types.ModuleType):
            self.state.constant(vars(value), value.__name__)
        self.attribute(value, "__dict__")

    def _built_in_len(self, value: Any) -> None:
        self.special(value, "__len__")

    def _built_in_next(self, iterator: Any, *_: Any) -> bool:
        self.list_items(iterator)
        return True

    def _built_in_id(self, value: Any) -> None:
        # Libraries ask only in order to tell objects apart, which the guards do anyway.
        if not self.is_in_our_code() and self.frame.f_globals.get("__name__") != "copy":
            self.state.pin(value)

    def _built_in_hash(self, value: Any) -> None:
        self.state.pin(value)
        self.use(value)
