"""A new interpreter begins as plain pytest would under the same environment."""

import os


def test_an_env_can_replace_pythonpath(suite):
    for name in ("old", "new"):
        (suite.path / name).mkdir()
        (suite.path / name / "library.py").write_text(f"VERSION = {name!r}")
    (suite.path / "old" / "dropped.py").touch()
    inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    old, new = (os.pathsep.join(filter(None, [name, *inherited])) for name in ("old", "new"))
    suite.write(f"""
        import library
        @xla_isolated(fresh=True)
        def test_old(): assert library.VERSION == "old"
        @xla_isolated(env={{"PYTHONPATH": {new!r}}})
        def test_new():
            assert library.VERSION == "new"
            with pytest.raises(ImportError):
                import dropped
    """)
    suite.run(PYTHONPATH=old).expect(test_old="passed", test_new="passed")
