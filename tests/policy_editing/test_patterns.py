import pytest

from picklegate.core.policy import patterns
from picklegate.policy_editing.patterns import lasting_pattern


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
    assert patterns.fault(pattern) is None
    assert patterns.matches((pattern,), path) and patterns.matches((pattern,), later)
    assert not patterns.matches((pattern,), "elsewhere/" + path)


def test_an_id_becomes_one_star():
    path = f"mlruns/0/{'3bf0a' * 6}d1/artifacts/model/model.pkl"
    assert lasting_pattern(path) == "mlruns/[0-9]*/*/artifacts/model/model.pkl"


@pytest.mark.parametrize("path", ["1000", "1/2", "2026-01-02", "3bf0a", "../1000", "0.5"])
def test_a_pattern_never_widens_to_everything(path):
    pattern = lasting_pattern(path)
    assert patterns.matches((pattern,), path)
    assert not any(patterns.matches((pattern,), other) for other in ("m.pkl", "src/m.pkl", "a-b-c"))
