import lzma
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from keystitch import storage
from keystitch.config.validation import merge
from keystitch.files.recipes import load_recipe
from keystitch.workflows import submission
from support import servers
from support.corpora import TINY, sentences, shared

ROOT = Path(__file__).parents[1]
MANIFESTS = ROOT / "infra/kubernetes"


def programs(*names):
    if missing := [name for name in names if not shutil.which(name)]:
        pytest.skip(f"needs {', '.join(missing)}")


def test_the_images_and_manifests_name_the_versions_that_are_tested():
    pinned = dict(re.findall(r"(.+)==(.+)", (ROOT / "constraints.txt").read_text()))
    assert f"_sdk:{pinned['apache-beam']}\n" in (ROOT / "infra/Dockerfile").read_text()
    assert set(re.findall("rayVersion: (.+)", "".join(path.read_text() for path in MANIFESTS.iterdir()))) == {
        pinned["ray"]
    }


@pytest.mark.engines
@pytest.mark.parametrize("name", ["dataflow", "flink"])
def test_beam_knows_the_shipped_options(name):
    from apache_beam.options.pipeline_options import PipelineOptions

    options = load_recipe(str(ROOT / f"infra/beam/{name}.yaml")).beam_options
    known = PipelineOptions(list(options)).get_all_options()
    assert options and {option[2:].partition("=")[0] for option in options} <= known.keys()


@pytest.mark.slow
def test_compose_accepts_its_file():
    programs("docker-compose")
    variables = servers.S3_KEYS | {"POSTGRES_PASSWORD": "made-up", "RAY_AUTH_TOKEN": "made-up"}
    command = [shutil.which("docker-compose"), "-f", ROOT / "infra/compose.yaml", "config", "--services"]
    assert {"head", "worker", "mlflow", "postgres", "store"} < set(
        subprocess.check_output(command, env=variables, text=True).split()
    )


@pytest.mark.slow
def test_an_overlay_sets_image_store_and_tracking_address_for_every_job(tmp_path):
    programs("kubectl")
    shutil.copytree(MANIFESTS, tmp_path / "base")
    literals = ["STORE=gs://ours", "MLFLOW_TRACKING_URI=https://tracking.example"]
    overlay = {
        "resources": ["base"],
        "images": [{"name": "keystitch", "newName": "images.example/texts", "newTag": "7"}],
        "configMapGenerator": [{"name": "keystitch-environment", "behavior": "merge", "literals": literals}],
    }
    (tmp_path / "kustomization.yaml").write_text(yaml.safe_dump(overlay))
    built = subprocess.check_output(["kubectl", "kustomize", tmp_path], text=True)
    assert re.findall("image: (.+)", built) == ["images.example/texts:7"] * 6
    assert "s3://" not in built and "mlflow:5000" not in built and built.count("name: keystitch-environment\n") == 7


@pytest.mark.slow
def test_an_api_server_accepts_the_manifests(tmp_path):
    programs("etcd", "kube-apiserver", "kubectl", "openssl")
    schemas = b"\n---\n".join(lzma.decompress(path.read_bytes()) for path in shared("data/kuberay").iterdir())
    client, peer, port = (servers.free_port() for _ in range(3))
    subprocess.run(["openssl", "genrsa", "-out", tmp_path / "key.pem", "2048"], check=True)
    (tmp_path / "tokens.csv").write_text("made-up,admin,1,system:masters\n")
    etcd = ["etcd", *(f"--{name}-client-urls=http://127.0.0.1:{client}" for name in ("listen", "advertise"))]
    etcd += [f"--listen-peer-urls=http://127.0.0.1:{peer}"]
    server = ["kube-apiserver", f"--etcd-servers=http://127.0.0.1:{client}", f"--secure-port={port}", "--cert-dir=."]
    server += ["--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"]
    server += ["--service-account-key-file=key.pem", "--service-account-signing-key-file=key.pem"]
    server += [
        "--service-account-issuer=test",
        "--token-auth-file=tokens.csv",
        "--service-cluster-ip-range=10.0.0.0/24",
    ]

    def kubectl(*arguments, content=None):
        command = ["kubectl", f"--server=https://127.0.0.1:{port}", "--token=made-up", "--insecure-skip-tls-verify"]
        command += ["--kubeconfig=/dev/null", f"--cache-dir={tmp_path}/cache"]
        return subprocess.run([*command, *arguments], input=content, capture_output=True)

    with (
        servers.serving(etcd, tmp_path / "etcd.log", lambda: servers.listens(client)),
        servers.serving(server, tmp_path / "api.log", lambda: not kubectl("get", "namespace", "default").returncode),
    ):
        kubectl("create", "-f", "-", content=schemas).check_returncode()
        servers.wait_for(lambda: not kubectl("wait", "--for=condition=Established", "crd", "--all").returncode, 90)
        result = kubectl("apply", "--dry-run=server", "--validate=strict", "-k", MANIFESTS)
        assert result.returncode == 0 and result.stdout.count(b"created") == 5, result.stderr
        misspelt = (MANIFESTS / "retrain.yaml").read_bytes().replace(b"groupName", b"group")
        assert kubectl("apply", "--dry-run=server", "-f", "-", content=misspelt).returncode


@pytest.mark.slow
def test_the_manifests_commands_run(site, tmp_path):
    """As KubeRay submits them, with a tiny model and with cores in place of GPUs."""
    mounted = yaml.safe_load((MANIFESTS / "recipe.yaml").read_text())
    (tmp_path / "recipe.yaml").write_text(
        yaml.safe_dump(merge(mounted, TINY) | {"train": TINY["train"] | {"engine": "ray"}})
    )
    storage.filesystem("s3://bucket").mkdir("keystitch")
    storage.write_bytes("s3://keystitch/corpus/a.txt", "\n".join(sentences(300)).encode())
    storage.write_bytes("s3://keystitch/requests/a.txt", b"storm ferry\n" * 8)
    cluster = submission.Cluster.at(site.address)
    for name in ("train", "retrain", "generate"):
        spec = yaml.safe_load((MANIFESTS / f"{name}.yaml").read_text())["spec"]
        command = spec.get("jobTemplate", spec)["entrypoint"].replace("/etc/keystitch", str(tmp_path))
        for old, new in {"=cuda": "=cpu", r"(workers=|--actors )\d": r"\g<1>1", r"--gpus \d": ""}.items():
            command = re.sub(old, new, command)
        variables = {"MLFLOW_TRACKING_URI": site.tracking, "STORE": "s3://keystitch"}
        job = cluster.client.submit_job(entrypoint=command, runtime_env={"env_vars": variables})
        log = "".join(cluster.follow(job))
        assert cluster.status(job)["status"] == "succeeded", log
    assert storage.read_json("s3://keystitch/texts/_summary.json")["model"].startswith("models:/texts/")
