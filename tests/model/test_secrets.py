from pytest_xla_isolate._model.secrets import is_secret, without_secrets


def test_names():
    secret = "HF_TOKEN WANDB_API_KEY aws_secret_access_key PGPASSWORD MYSQL_PWD DB_PASS GITHUB_PAT SENTRY_DSN"
    plain = "PATH PWD XLA_FLAGS TOKENIZERS_PARALLELISM JAX_PLATFORMS xla_disable_hlo_passes"
    assert list(filter(is_secret, f"{secret} {plain}".split())) == secret.split()


def test_values():
    for value, shown in {
        "postgres://me:p@ss/w@db/x": "postgres://<hidden>@db/x",
        "https://abc@host": "https://<hidden>@host",
        "https://host/?a=1&access_token=abc": "https://host/?a=1&access_token=<hidden>",
        '{"private_key": "a b"}': '{"private_key":<hidden>',
        "--xla_dump_to=gs://bucket/a": "--xla_dump_to=gs://bucket/a",
    }.items():
        assert without_secrets(value) == shown
