"""Every credential here is made up, and put together from parts so that no scanner takes it for a real one."""

import pytest
from people import KEY, script

from evolve.errors import EvolveError, InvalidConfigError, RejectedError
from evolve.masking import Mask, find_passwords, without_password
from evolve.proposers.agent.sandbox import AgentFolder
from evolve.source.credentials import Credentials
from evolve.source.holdout_filter import HoldoutFilter
from evolve.source.patch import apply_program, render_patch
from evolve.source.snapshot import walk_shareable
from evolve.source.splice import splice
from evolve.text import shorten

RANDOM = "Zq7hW2kLp9Xv4TnB8mRc3YdF6sGj1AeU5oKi"
GITHUB, AWS = "ghp_" + RANDOM, "AKIA" + "Q7HW2KLP9XV4TNB8"
PRIVATE = "-----BEGIN " + f"PRIVATE KEY-----\n{RANDOM}\n{RANDOM[::-1]}\nQw==\n-----END PRIVATE KEY-----\n"


@pytest.mark.parametrize(
    "line, secret",
    [
        ("connect('{}')", GITHUB),
        ("# was {}", AWS),
        ("Client('{}')", "sk-ant-" + f"api03-{RANDOM}"),
        ("login('{}')", "hf_" + "abcdefghijKLMNOPQRSTuvwxyzABCDEFGH"),
        ("x = '{}'", "eyJ" + f"hbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.{RANDOM}"),
        ("DB_PASSWORD: str = '{}'", "hunter2!"),
        ("connect(password='{}')", "postgres"),
        ("API_KEY = (\n    '{}'\n)", "5d41402abc4b2a76b9719d911017c592"),
        ("os.environ['SERVICE_TOKEN'] = '{}'", RANDOM),
        ("os.getenv('API_KEY', '{}')", RANDOM),
        ("{{'Authorization': 'Bearer {}'}}", "abc.def.123"),
        ("ValueError: invalid literal: 'password: {}\\n'", "FAKEKEY1234567890"),
        ("'postgres://app:{}@db:5432/app'", "s3cr/et"),
        ("'https://example.com/v1?page=2&api_key={}'", "abc123"),
        ("'https://example.com/hooks/{}/send'", RANDOM),
        ("API_KEY_PROD = '{}'", RANDOM),
        ("API_KEYS = [\n    'default_key_name',\n    '{}',\n]", RANDOM),
        ("api_key: Final[str] = '{}'", RANDOM),
        ("api_key = SecretStr('{}')", RANDOM),
        ("PASSWORD = '''{}'''", RANDOM),
        ("SECRET_KEY = '{}'", "django-insecure-a$b(c%(d@x19z#k2m4=_q+w7%s"),
        ("get(url, auth=('me', '{}'))", "hunter22"),
        ("HTTPBasicAuth('me', '{}')", "hunter22"),
        ("'Server=db;Uid=sa;Pwd={};'", "hunter22"),
        ("'host=db password={} user=app'", "hunter22"),
        ("'curl -u me:{} localhost'", "hunter22"),
        ("'mysql --password {}'", "hunter22"),
        ("{{'Cookie': 'session={}; a=b'}}", RANDOM),
        ("DB_PASS = '{}'", "postgres"),
        ("connect(user='sa', pwd='{}')", "hunter2!"),
        ("pswd = '{}'", "hunter22"),
        ("passcode = '{}'", "84213377"),
        ("PASSWORD_PROD = '{}'", "hunter22!"),
        ("password2 = '{}'", "hunter22"),
        ("password = '{}'", "correct horse battery"),
        ("{{'user': 'me', 'pass': '{}'}}", "hunter22"),
        ("smtp.login(user, '{}')", "hunter22"),
        ("wandb.login(key='{}')", "5d41402abc4b2a76b9719d911017c592"),
        ("system('PGPASSWORD={} psql')", "hunter22"),
        ("system('mysql -u me -p{} shop')", "hunter22"),
        ("DB_PW = '{}'", "postgres"),
        ("{{'adminPw': '{}'}}", "hunter22"),
        ("os.getenv('MYSQL_PWD', '{}')", "hunter22"),
        ("'https://example.com/#access_token={}'", RANDOM),
    ],
)
def test_a_credential_is_masked_and_restored(line, secret):
    credentials, text = Credentials(), line.format(secret)
    masked = credentials.mask(text)
    assert masked == line.format(masked[masked.index("[hidden") :][:15])
    assert credentials.mask(masked) == masked and credentials.restore(masked, [("a.py", text)]) == text


@pytest.mark.parametrize("text", [PRIVATE, repr(PRIVATE)])
def test_each_line_of_a_private_key_is_masked(text):
    assert Credentials().mask(text).count("[hidden#") == 3


@pytest.mark.parametrize(
    "line",
    [
        "SHA = 'e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855'",
        "cache_key = '5d41402abc4b2a76b9719d911017c592'",
        "NAMESPACE = '6ba7b810-9dad-11d1-80b4-00c04fd430c8'",
        "TOKEN_CHARS = 'ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/'",
        "model_key = 'claude-3-5-sonnet-20241022'; key = 'data/2024/01/15/part-0001.parquet'",
        "first_pass = 'forward'; connect(host=host, password=password_of_user)",
        "TOKEN_ID = '6ba7b810-9dad-11d1-80b4-00c04fd430c8'; tokens = ['internationalization']",
        "f'host=db password={password}' + 'docker run -u 1000:100000 --token $TOKEN'",
        "pwd = '/home/me/project'; OLDPWD = 'C:/projects'; pw = power_of_two; line = 'pw=0.731058'",
        "errors = {'password': 'This field is required'}; password = 'enter your password'; {'pass': 'forward'}",
        "PASSWORD_FIELD = 'id_login'; connect(DB_PASSWORD=from_vault, port=1); system('mysql --port 330600')",
        "PRIME = 170141183460469231731687303715884105727",
        "GENE = 'ACCAGTTGACCAGGTTACGTACCA'",
        "eos_token = '<|endoftext|>'; TOKEN = r'[A-Za-z0-9_]+'",
        "password = read_password2(); secret = candidate; token = tokens[0]",
        "api_key = os.environ['OPENAI_API_KEY']; API_KEY = 'OPENAI_API_KEY'",
        "FIELDS = ['password', 'username', 'api_key', 'created_at_time']",
        "getpass('Password: ') or input('Secret:', 'again')",
        "f'https://{user}:{password}@host/?key={key}'",
        "'https://example.com/a/commit/da39a3ee5e6b4b0d3255bfef95601890afd80709'",
        "'ssh://git@example.com/project' + 'http://localhost:8080/@me?api-version=2024-02-15-preview'",
        "line.startswith('-----BEGIN PRIVATE KEY-----') and names_of_everything",
    ],
)
def test_ordinary_code_stays(line):
    assert Credentials().mask(line) == line


@pytest.mark.parametrize(
    "address",
    [
        "https://me:{}@host/v1",
        "https://{}@host/v1",
        "https://host:8080/v1?user=a@b&sig={}&n=1",
        "https://host/{}/v1?api-version=2024-02-15-preview",
        "https://host/v1?{}",
        "https://host/v1#{}",
        "redis://:{}@host:6379/0",
        "unix:///run/abc123def456ghi/redis.sock?password={}",
    ],
)
def test_a_key_is_found_in_any_part_of_an_address(address):
    assert set(find_passwords(address.format(RANDOM))) == {RANDOM}
    assert without_password(address.format(RANDOM)) == address.format("[hidden]")


def test_a_value_is_masked_where_a_text_was_shortened_within_it():
    assert Mask([RANDOM])(shorten(f"a {RANDOM} b {RANDOM} c", 40)) == "a [hidden]\n[...]\n[hidden] c"


def test_secret_files_are_known_by_name_or_content_and_data_stays(user):
    named = ["secrets.yaml", "a/Token.json", "kaggle.json", "terraform.tfstate.backup", "secrets/db", "prod.tfvars"]
    secrets = dict.fromkeys(named, "x") | {
        "my-project-4f2a.json": '{"type": "service_account", "private_key": "x"}',
        "deploy": PRIVATE,
        "github.txt": GITHUB,
    }
    kept = dict.fromkeys(["secrets.py", "token.py", "tokenizer.json", "credentials/aws.py", "ignored.csv"], "")
    kept |= {
        ".gitignore": "ignored.csv",
        "run.yaml": "key: 20240115_run_0001_final",
        "config.yaml": "rate: 0.1\nlayers: 12\npassword: hunter22\n",
    }
    for path, text in (secrets | kept).items():
        user.write(text, path)
    snapshot = user.load()[1].snapshot
    assert set(snapshot.secrets) == set(secrets) and set(snapshot.hashes) == {"main.py", *kept}
    assert {path for path, entry in walk_shareable(user.folder) if entry.is_file()} == {"main.py", *kept}


@pytest.mark.parametrize("setting", ["targets", "holdout_paths"])
def test_no_other_setting_grants_a_secret_file(user, setting):
    user.write("x", "secrets.yaml")
    with pytest.raises(InvalidConfigError, match=r"secrets\.yaml.* is hidden as a secret"):
        user.load(**{setting: ["secrets.yaml"]})


def test_an_agents_copy_and_a_teams_tools_have_masks(user, tmp_path):
    user.write(script(f"@evolve()\ndef answer():\n    return len('{GITHUB}')"))
    user.write(f'KEY = """{PRIVATE}"""\nLAST = 1\n', "unused.py")
    user.write("rate: 0.1\nlayers: 12\npassword: hunter\n", "config.yaml")
    project = user.load()[1]
    holdout_filter, parent = HoldoutFilter(project), project.sources.original("0")
    copy = AgentFolder(holdout_filter, tmp_path / "copy")
    shown = [file.read_text() for file in copy.folder.iterdir()]
    shown += [line for path in holdout_filter.paths for _, line in holdout_filter.lines(path)]
    assert not [text for text in shown if RANDOM in text or "hunter" in text]
    assert list(holdout_filter.lines("unused.py"))[-1] == (7, "LAST = 1")
    edited = copy.files_of(parent)["main.py"].decode().replace("len(", "1 + len(")
    assert RANDOM not in edited and f"1 + len('{GITHUB}')" in splice(project.sources, parent, edited).code


@pytest.mark.parametrize("mask", [Credentials().mask(GITHUB), "[hidden]"])
def test_code_with_the_mask_of_another_files_secret_is_rejected(user, mask):
    user.write(f"token: {GITHUB}", "secrets.yaml")
    sources = user.load()[1].sources
    with pytest.raises(RejectedError, match=r"masks a secret that is not in main\.py"):
        splice(sources, sources.original("0"), f"def answer():\n    return '{mask}'")


OTHER_KEY = "sk-other-7d793037a0760186"
WITH_KEYS = f"@evolve()\ndef answer(x, hidden):\n    a = 1\n    keys = '{KEY}', '{OTHER_KEY}'\n    return x[hidden]"


def changed(user, monkeypatch, old, new):
    monkeypatch.setenv("OPENAI_API_KEY", OTHER_KEY)
    user.write(script(WITH_KEYS))
    sources = user.load(api_key=KEY)[1].sources
    parent = sources.original("0")
    assert "sk-" not in parent.code
    return sources, splice(sources, parent, parent.code.replace(old, new))


@pytest.mark.parametrize("way", ["apply", "git apply"])
@pytest.mark.parametrize("old, new", [("a = 1", "a = 2"), ("keys =", "both ="), ("return x", "return -x")])
def test_a_patch_fits_a_file_with_evolves_own_keys(user, monkeypatch, way, old, new):
    sources, program = changed(user, monkeypatch, old, new)
    if way == "apply":
        assert (
            apply_program(sources, program, user.folder) == ["main.py"]
            and apply_program(sources, program, user.folder) == []
        )
    else:
        user.write(render_patch(sources, program, user.folder), "p")
        user.types("git", "apply", "p")
    assert user.read() == script(WITH_KEYS.replace(old, new))


def test_a_patch_leaves_out_a_key_that_it_can_do_without(user, monkeypatch):
    assert b"keys" not in render_patch(*changed(user, monkeypatch, "return x", "return -x"))


def test_a_key_that_is_gone_is_not_applied_as_a_mask(user):
    user.write(script(f"OWN = '{KEY}'\n\n\n\n@evolve()\ndef answer():\n    return 1"))
    sources = user.load(api_key=KEY)[1].sources
    program = splice(sources, sources.original("0"), "def answer():\n    return '[hidden]'")
    user.write(render_patch(sources, program), "p")
    user.types("git", "apply", "p", exits=1)
    user.write(user.read().replace(repr(KEY), "None"))
    with pytest.raises(EvolveError, match=r"a key that main\.py no longer holds"):
        apply_program(sources, program, user.folder)


def test_a_pem_file_is_a_secret_unless_it_holds_certificates_alone(user):
    certificate = f"-----BEGIN CERTIFICATE-----\n{RANDOM}\n-----END CERTIFICATE-----\n"
    for path, text in {"ca.pem": 2 * certificate, "both.pem": certificate + PRIVATE, "other.pem": RANDOM}.items():
        user.write(text, path)
    assert user.load()[1].snapshot.secrets == ("both.pem", "other.pem")


@pytest.mark.parametrize("granted", [".kaggle", ".kaggle/kaggle.json"])
def test_a_granted_secret_outside_the_project_is_masked_in_an_error(user, tmp_path_factory, granted):
    (home := tmp_path_factory.mktemp("home")).joinpath(".kaggle").mkdir()
    (home / ".kaggle/kaggle.json").write_text(f'{{"anything": "{RANDOM}"}}')
    credentials = user.load(read_paths=[str(home / granted)])[1].sources.credentials
    assert credentials.mask(f"KeyError: {RANDOM}").startswith("KeyError: [hidden#")
