def crash_once(monkeypatch, owner, name, *, call=1, after):
    original, calls = getattr(owner, name), []

    async def crashing(*args, **kwargs):
        calls.append(None)
        if len(calls) == call and not after:
            raise RuntimeError("crash")
        result = await original(*args, **kwargs)
        if len(calls) == call:
            raise RuntimeError("crash")
        return result

    monkeypatch.setattr(owner, name, crashing)
