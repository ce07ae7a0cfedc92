"""Takes two kinds of idle work out of Triton's interpreter, which more than halves its time."""

from dataclasses import replace
from functools import cache


@cache
def speed_up():
    from triton.runtime import interpreter

    # Each int32 operation is repeated in int64, for an assertion that only `debug` would make.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)

    # Each call of a device function patches `triton.language` anew, though the patches stay until
    # the launch ends. Which ones are needed depends only on the function's module.
    patch_language, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched_for = set()

    def patch_once(function):
        if function.__module__ not in patched_for:
            patched_for.add(function.__module__)
            return patch_language(function)
        return None  # Only a launch's first call uses the result.

    def launch_unpatched(*args, **kwargs):
        patched_for.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang = patch_once
    interpreter.GridExecutor.__call__ = launch_unpatched
