"""On each platform the advice names an extra, and that extra installs what the platform can run. Machines are fakes."""

import re
import sys
from importlib.util import find_spec

import pytest
from packaging.requirements import Requirement

from enginebuild.commands import doctor
from enginebuild.common import gpu, installing
from enginebuild.common.builders import CLASSIC, RTX
from enginebuild.common.gpu import Gpu
from enginebuild.common.installing import Platform
from enginebuild.core.toolchain import Python
from enginebuild.errors import Unavailable
from enginebuild.plan.machine import Machine
from enginebuild.spec.resolved import Target
from enginebuild.trt.runtime import cuda, library
from tests.project import REPO

pytestmark = pytest.mark.plain

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib  # pytest depends on it

EXTRAS = tomllib.loads((REPO / "pyproject.toml").read_text("utf-8"))["project"]["optional-dependencies"]


def card(sm, cuda_version):
    return [Gpu("GPU-0", "Card", sm, 1, 1, "driver", cuda_version)]


X86 = Platform("linux-x86_64", card(89, "13.0"), "6.8.0-45-generic")
X86_R550 = X86._replace(gpus=card(89, "12.4"))
X86_NO_GPU = X86._replace(gpus=[])
WINDOWS = Platform("win-amd64", card(89, "13.1"))
WINDOWS_R560 = WINDOWS._replace(gpus=card(89, "12.6"))
GH200 = Platform("linux-aarch64", card(90, "13.0"), "6.8.0-1013-nvidia-64k")
GH200_R550 = GH200._replace(gpus=card(90, "12.4"))
JETPACK_6 = Platform("linux-aarch64", card(87, "12.6"), "5.15.148-tegra")
JETPACK_7 = Platform("linux-aarch64", card(110, "13.0"), "6.8.12-tegra")


def requirements(advice, platform):
    """The versions of each package that the extra in `advice` allows on a platform."""
    (extra,) = re.findall(r"enginebuild\[([\w-]+)\]", advice)
    machine = platform.tag.partition("-")[2].replace("amd64", "AMD64")
    environment = {"platform_machine": machine, "platform_release": platform.kernel or "11"}
    parsed = map(Requirement, EXTRAS[extra])
    return {each.name: each.specifier for each in parsed if not each.marker or each.marker.evaluate(environment)}


def interpreter(platform, monkeypatch, **packages):
    monkeypatch.setattr(installing, "kernel", lambda: platform.kernel)
    python = Python(sys.executable, "3.10", platform.tag, [])
    python.packages = {name.replace("_", "-"): (version, "") for name, version in packages.items()}
    return python


def plan_error(platform, monkeypatch, builder, version=None, **packages):
    machine = Machine(REPO)
    machine.gpus = platform.gpus
    python = interpreter(platform, monkeypatch, **packages)
    machine.python = lambda name: python
    return str(machine.builder_or_reason(Target("t", builder=builder, version=version, gpu=[], python=None)))


@pytest.mark.parametrize(
    ("platform", "builder", "package"),
    [
        (X86, CLASSIC, "tensorrt"),
        (X86, RTX, "tensorrt-rtx"),
        (X86_NO_GPU, RTX, "tensorrt-rtx"),
        (X86_R550, CLASSIC, "tensorrt-cu12"),
        (X86_R550, RTX, "tensorrt-rtx-cu12"),
        (WINDOWS, CLASSIC, "tensorrt"),
        (WINDOWS_R560, CLASSIC, "tensorrt-cu12"),
        (GH200, CLASSIC, "tensorrt"),
        (GH200_R550, CLASSIC, "tensorrt-cu12"),
    ],
)
def test_the_plans_advice_installs_a_builder_that_the_driver_runs(monkeypatch, platform, builder, package):
    allowed = requirements(plan_error(platform, monkeypatch, builder), platform)
    assert allowed.keys() == {"enginebuild", "cuda-bindings", package}
    assert ("13.0.0" in allowed["cuda-bindings"]) == (platform.cuda != 12)


def test_arm_with_cuda_12_gets_only_releases_that_have_wheels():
    allowed = requirements(installing.advice(CLASSIC, GH200_R550), GH200_R550)["tensorrt-cu12"]
    releases = ["10.4.0", "10.5.0", "10.13.0.35", "10.13.2.6", "11.4.0.106"]
    assert list(allowed.filter(releases)) == ["10.5.0", "10.13.0.35"]


@pytest.mark.parametrize("builder", ["auto", CLASSIC, RTX])
@pytest.mark.parametrize("platform", [JETPACK_6, JETPACK_7, JETPACK_6._replace(gpus=[])])
def test_a_jetson_is_sent_to_jetpack_and_pip_installs_no_builder_there(monkeypatch, platform, builder):
    error = plan_error(platform, monkeypatch, builder)
    assert "--system-site-packages" in error
    assert requirements(error, platform).keys() == {"enginebuild", "cuda-bindings"}


def test_a_jetson_in_a_cluster_is_known_by_its_gpu():
    assert "JetPack" in installing.advice(CLASSIC, JETPACK_6._replace(kernel=""))


@pytest.mark.parametrize(
    ("platform", "builder"),
    [(GH200_R550, RTX), (X86._replace(gpus=card(86, "11.4")), CLASSIC), (WINDOWS_R560._replace(tag="win-arm64"), RTX)],
)
def test_a_driver_that_no_wheel_suits_must_be_updated(platform, builder):
    assert installing.advice(builder, platform).startswith("install NVIDIA driver 580 or later, then pip install")


def test_a_mac_is_not_told_to_install_anything():
    assert "pip install" not in installing.advice(RTX, Platform("darwin-arm64"))


def test_a_target_with_a_version_gets_the_platforms_package(monkeypatch):
    assert '"tensorrt-cu12==10.8.*"' in plan_error(X86_R550, monkeypatch, CLASSIC, "10.8", tensorrt_cu12="10.9.0")
    assert "a JetPack that has tensorrt 10.8" in plan_error(JETPACK_6, monkeypatch, CLASSIC, "10.8", tensorrt="10.3.0")
    assert "JetPack (6.1 or later)" in plan_error(JETPACK_6, monkeypatch, CLASSIC, tensorrt="8.6.2")


@pytest.mark.parametrize(("platform", "expected"), [(X86_R550, "[tensorrt-cu12]"), (JETPACK_6, "JetPack")])
def test_the_runtime_advises_by_platform(monkeypatch, platform, expected):
    monkeypatch.setattr(gpu, "visible", lambda: platform.gpus)
    monkeypatch.delitem(library.LOADED, CLASSIC, raising=False)
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    with pytest.raises(Unavailable, match=re.escape(expected)):
        library.load(CLASSIC)
    with pytest.raises(Unavailable, match='pip install "cuda-bindings<13"'):
        cuda.Device()


def test_doctor_says_how_to_replace_packages_that_the_driver_cannot_run(monkeypatch):
    packages = dict.fromkeys(["tensorrt", "tensorrt_cu13", "tensorrt_cu13_libs", "tensorrt_lean"], "11.4")
    python = interpreter(X86_R550, monkeypatch, **packages)
    bindings, builder = doctor.installation_problems(python, X86_R550.gpus)
    assert bindings.endswith('pip install "cuda-bindings<13"')
    assert builder.endswith(
        "install driver 580 or later, or pip uninstall -y tensorrt tensorrt-cu13 tensorrt-cu13-libs; "
        'then pip install "enginebuild[tensorrt-cu12]"'
    )


def test_doctor_offers_no_cuda_12_where_there_is_no_such_wheel(monkeypatch):
    python = interpreter(GH200_R550, monkeypatch, tensorrt_rtx="1.7", tensorrt_rtx_cu13_libs="1.7", cuda_bindings="12")
    assert next(doctor.installation_problems(python, GH200_R550.gpus)).endswith("install driver 580 or later")


def test_ray_is_new_enough_for_label_selectors():
    (ray,) = map(Requirement, EXTRAS["ray"])
    assert list(ray.specifier.filter(["2.48.0", "2.49.0"])) == ["2.49.0"]


def test_the_installed_ray_takes_our_label_selector(project):
    """Ray checks a task's options without a cluster, so none is started."""
    if not find_spec("ray"):
        pytest.skip("needs the ray extra")
    project.env["RAY_USAGE_STATS_ENABLED"] = "0"
    project.python("""
        import types, ray
        from enginebuild.core.cluster import Cluster

        assert Cluster._on(types.SimpleNamespace(_ray=ray), ["a" * 56, "b" * 56], lambda: None, num_cpus=1).remote
        assert not ray.is_initialized()
    """)


def test_the_readme_names_every_extra():
    readme = (REPO / "README.md").read_text("utf-8")
    assert [extra for extra in EXTRAS if extra != "dev" and f"`{extra}`" not in readme] == []
