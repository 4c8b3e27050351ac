import json
import os
import sys
import sysconfig
import venv
from pathlib import Path

from tests.cluster.site import pretending


def names(site, *flags):
    return [image["name"] for image in json.loads(site.output("images", "--json", *flags))["images"]]


def test_catalogue_and_framework_check(site, tmp_path):
    plain = tmp_path / "plain"
    venv.create(plain, symlinks=True)
    Path(sysconfig.get_path("purelib", "venv", {"base": plain}), "torch.py").touch()
    assert site.output("images", "add", "plain", plain) == "plain is added, for pytorch.\n"
    assert names(site, "--framework=PyTorch") == ["plain", "current"]
    assert names(site, "--framework=horovod") == ["current"]
    assert "already" in site.run("images", "add", "current", plain).stderr
    assert "lacks" in site.run("images", "add", "other", plain, "--framework=deepspeed").stderr

    refused = site.run("create", "a", "--image=plain", "--framework=megatron")
    assert "needs megatron, which the image plain lacks. Run `pip install megatron-core` in it." in refused.stderr
    site.create("a", "--image=plain", "--framework=pytorch", "--nodes=1")
    site.output("images", "remove", "plain")
    assert names(site) == ["current"]
    assert site.shell("a", "python -c 'import sys; print(sys.prefix)'") == f"{plain}\n"


def test_root_folder(site, tmp_path):
    root = tmp_path / "root"
    (root / "etc").mkdir(parents=True)
    (root / "etc/issue").write_text("the image's own\n")
    system = [Path("/", name) for name in ("usr", "bin", "sbin", "lib", "lib64")]
    for link in filter(Path.is_symlink, system):
        (root / link.name).symlink_to(os.readlink(link))
    binds = {folder: f"{root}{folder}" for folder in system if folder.is_dir() and not folder.is_symlink()}
    binds |= {sys.base_prefix: f"{root}{sys.base_prefix}", sys.prefix: f"{root}/opt/venv"}
    site.prefix = pretending(*(f"bind={source}={target}" for source, target in binds.items()))
    site.create("a", "--image", root, "--framework=pytorch")
    script = f"ssh a-1 cat /etc/issue; python -c 'import sys; print(sys.prefix)'; ls {__file__} 2>/dev/null || echo no"
    assert site.shell("a", script) == "the image's own\n/opt/venv\nno\n"


def test_user_site_belongs_to_a_python_that_is_no_virtual_environment(site, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONUSERBASE", str(tmp_path / "user"))
    packages = Path(sysconfig.get_path("purelib", "posix_user", {"userbase": tmp_path / "user"}))
    packages.mkdir(parents=True)
    (packages / "torch.py").write_text("print('from the user site')")
    site.create("a", "--image", sys.base_prefix, "--framework=pytorch", "--nodes=1")
    assert site.shell("a", "python3 -c 'import torch'") == "from the user site\n"


def test_missing_gloo_is_announced(site):
    site.output("images", "add", "bare", sys.prefix, "--framework=horovod")
    assert "pip install torch" in site.run("create", "a", "--image=bare").stderr
