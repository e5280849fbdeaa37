import pytest

from picklegate.core.policy.paths import parse_pattern, permits
from picklegate.policy_editing.patterns import folder_patterns, lasting_pattern, lasting_patterns


@pytest.mark.parametrize(
    ("path", "later"),
    [
        ("runs/checkpoint-500/a.bin", "runs/checkpoint-1000/a.bin"),
        ("epoch=3-loss=0.25.ckpt", "epoch=12-loss=1.5.ckpt"),
        (
            f"mlruns/0/{'3bf0a' * 6}d1/artifacts/model/model.pkl",
            f"mlruns/81/{'e' * 32}/artifacts/model/model.pkl",
        ),
        (f"mlruns/1/models/m-{'3bf0' * 8}/model.pkl", f"mlruns/2/models/m-{'c1' * 16}/model.pkl"),
        (
            "wandb/run-20260101_120000-qwertyui/files/m.pt",
            "wandb/run-20270203_010203-a1b2c3d4/files/m.pt",
        ),
        (
            "cats/k3xv9zqa/checkpoints/epoch=3-step=80.ckpt",
            "cats/abcdefgh/checkpoints/epoch=9-step=200-v1.ckpt",
        ),
        (
            "out/550e8400-e29b-41d4-a716-446655440000.pkl",
            "out/deadbeef-face-4abc-bead-cafebabeface.pkl",
        ),
        ("out/2026-01-02T10-11-12/m.pt", "out/2027-11-30T23-59-59/m.pt"),
        ("runs/Dec25_10-30-00_host/m.pt", "runs/Jan02_11-00-00_host/m.pt"),
        ("lr=1e-05/m.pt", "lr=0.001/m.pt"),
        ("runs/detect/train/weights/best.pt", "runs/detect/train2/weights/best.pt"),
        ("runs/detect/train2/weights/best.pt", "runs/detect/train/weights/best.pt"),
        ("1000", "2000"),
        *((path, path) for path in ("a[1]*?.pt", "!a", "#a", "a\\b\nc ", "\udcff.pt", "é/ü.pt2")),
    ],
)
def test_a_suggested_pattern_is_valid_and_matches_later_runs_only(path, later):
    pattern = lasting_pattern(path)
    assert parse_pattern(pattern) == pattern
    assert permits((pattern,), path) and permits((pattern,), later)
    assert not permits((pattern,), "elsewhere/" + path)


def test_an_id_becomes_one_star():
    path = f"mlruns/0/{'3bf0a' * 6}d1/artifacts/model/model.pkl"
    assert lasting_pattern(path) == "mlruns/[0-9]*/*/artifacts/model/model.pkl"


@pytest.mark.parametrize("path", ["1000", "1/2", "2026-01-02", "3bf0a", "../1000", "0.5"])
def test_a_pattern_never_widens_to_everything(path):
    pattern = lasting_pattern(path)
    assert permits((pattern,), path)
    assert not any(permits((pattern,), other) for other in ("m.pkl", "src/m.pkl", "a-b-c"))


@pytest.mark.parametrize(
    ("path", "later", "stranger"),
    [
        ("20240101/1.pkl", "20251231/22.pkl", "downloads/x.pkl"),
        ("v1/m2.pkl", "v10/m3.pkl", "vendor/mine.pkl"),
        ("3bf0a1c2/model.pkl", "aa01ffe9/model.pkl", "downloads/model.pkl"),
        ("k3xv9zqa/model.pkl", "a1b2c3d4/model.pkl", "downloads/model.pkl"),
        ("1/3bf0a1c2/model.pkl", "2/aa01ffe9/model.pkl", "1/downloads/model.pkl"),
        ("v1/weights/best.pt", "v2/weights/best.pt", "vendor/weights/best.pt"),
        ("down/weights/best.pt", "down/weights/best.pt", "downloads/weights/best.pt"),
        ("Dec25_10-30-00/m.pt", "Jan02_11-00-00/m.pt", "Downloads/m.pt"),
    ],
)
def test_what_varies_is_not_widened_to_a_strangers_folder(path, later, stranger):
    pattern = (lasting_pattern(path),)
    assert permits(pattern, path) and permits(pattern, later) and not permits(pattern, stranger)


def test_a_pattern_that_another_covers_is_left_out():
    paths = ["run/1/m.pkl", "run/1-final/m.pkl", "run/2-best/m.pkl", "other/m.pkl"]
    assert lasting_patterns(paths) == ("other/m.pkl", "run/[0-9]*/m.pkl")


def test_wider_patterns_stay_below_their_top_folder():
    paths = [f"{top}/{name}.pkl" for top in ("a", "b") for name in "wxyz"] + ["c/x.pkl"]
    assert folder_patterns(paths) == ("a/*.pkl", "b/*.pkl", "c/x.pkl")
