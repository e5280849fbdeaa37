"""For each preset, a small model of its library, saved as that library's users save one.

Each function imports its own library, so that only the ones under test need be installed.
"""

import pickle
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

X = np.random.default_rng(0).random((60, 4))
Y = (np.arange(60) % 3 == 0).astype(int)
SERIES = np.cumsum(X[:, 0]) + 1
SENTENCES = [line.split() for line in ("the cat sat down .", "a dog sat up .", "the dog ran .")] * 5

WRITERS: dict[str, Callable[[Path], None]] = {}
# Ordinary files with names that no preset may hold; docs/presets.md says why.
NEEDS_ENTRIES = {
    "statsmodels": {"statsmodels.base.data.ModelData", "statsmodels.base.data.PandasData"},
    "sphinx": {"sphinx.config.Config", "sphinx.locale._TranslationProxy"},
}


def writer(function: Callable[[Path], None]) -> Callable[[Path], None]:
    WRITERS[function.__name__.replace("_", "-")] = function
    return function


def dump(folder: Path, **values: object) -> None:
    for name, value in values.items():
        for protocol in (2, 5):
            (folder / f"{name}-{protocol}.pkl").write_bytes(pickle.dumps(value, protocol))


def dated() -> Any:
    import pandas as pd

    return pd.Series(SERIES, pd.date_range("2020", periods=60))


def pictures(root: str) -> None:
    from PIL import Image

    for number in range(16):
        path = Path(root, ("train", "val")[number % 2], "ab"[number // 8], f"{number}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (32, 32), (number * 15, 0, 0)).save(path)


@writer
def ultralytics(folder: Path) -> None:
    from ultralytics import RTDETR, YOLO, settings
    from ultralytics.cfg import get_cfg

    settings.update(sync=False)
    for name in ("yolov5n", "yolov8n-seg", "yolov9t", "yolov10n", "yolo11n-pose", "yolo12n"):
        model = YOLO(f"{name}.yaml")
        model.model.args = get_cfg()
        model.model.criterion = model.model.init_criterion()  # as after training
        model.save(folder / f"{name}.pt")
    RTDETR("rtdetr-l.yaml").save(folder / "rtdetr.pt")
    pictures("pictures")
    options = {"imgsz": 32, "epochs": 1, "workers": 0, "plots": False, "save_period": 1}
    model = YOLO("yolo11n-cls.yaml")
    model.train(data=str(Path("pictures").resolve()), pretrained=False, **options)
    shutil.copytree(model.trainer.wdir, folder, dirs_exist_ok=True)


@writer
def torchvision(folder: Path) -> None:
    import torch
    from torchvision import models, transforms
    from torchvision.transforms import v2

    names = "resnet18 mobilenet_v3_small efficientnet_b0 densenet121 shufflenet_v2_x0_5 swin_t"
    for name in [*names.split(), "squeezenet1_1", "convnext_tiny", "regnet_x_400mf"]:
        torch.save(models.get_model(name), folder / f"{name}.pt")
    torch.save(
        models.detection.fasterrcnn_mobilenet_v3_large_fpn(weights_backbone=None),
        folder / "rcnn.pt",
    )
    for name, kit in {"v1": transforms, "v2": v2}.items():
        steps = [kit.Resize(8), kit.RandomHorizontalFlip(), kit.ToTensor(), kit.Normalize([0], [1])]
        torch.save(kit.Compose(steps), folder / f"{name}.pt")


@writer
def timm(folder: Path) -> None:
    import timm
    import torch

    for name in ("resnet18", "efficientnet_b0", "vit_tiny_patch16_224", "convnext_atto"):
        torch.save(timm.create_model(name), folder / f"{name}.pt")


@writer
def stable_baselines3(folder: Path) -> None:
    import torch
    from sb3_contrib import RecurrentPPO
    from stable_baselines3 import DQN, PPO, SAC, TD3
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.noise import NormalActionNoise
    from stable_baselines3.common.vec_env import VecNormalize

    normalized = VecNormalize(make_vec_env("CartPole-v1"))
    short, small = {"n_steps": 16, "batch_size": 16}, {"buffer_size": 50}
    noise = NormalActionNoise(np.zeros(1), np.ones(1))
    for model in (
        PPO("MlpPolicy", normalized, policy_kwargs={"activation_fn": torch.nn.ReLU}, **short),
        RecurrentPPO("MlpLstmPolicy", "CartPole-v1", **short),
        DQN("MlpPolicy", "CartPole-v1", **small),
        SAC("MlpPolicy", "Pendulum-v1", **small),
        TD3("MlpPolicy", "Pendulum-v1", action_noise=noise, **small),
    ):
        model.learn(32).save(folder / type(model).__name__)
    model.save_replay_buffer(folder / "buffer.pkl")
    model.policy.actor.save(folder / "actor.pt")
    normalized.save(folder / "normalize.pkl")


@writer
def catboost(folder: Path) -> None:
    import catboost
    import joblib

    model = catboost.CatBoostClassifier(iterations=2).fit(X, Y)
    joblib.dump(model, folder / "model.joblib")
    dump(folder, regressor=catboost.CatBoostRegressor(iterations=2).fit(X, SERIES))


@writer
def prophet(folder: Path) -> None:
    from prophet import Prophet

    frame = dated().rename("y").rename_axis("ds").reset_index()
    holidays = Prophet().add_country_holidays("US")
    dump(folder, plain=Prophet().fit(frame), holidays=holidays.fit(frame))
    dump(folder, sampled=Prophet(mcmc_samples=20).fit(frame))


@writer
def statsmodels(folder: Path) -> None:
    import pmdarima
    import statsmodels.api as sm

    series = dated()
    seasonal = {"trend": "add", "seasonal": "add", "seasonal_periods": 4}
    for model in (
        *(sm.OLS(SERIES, X), sm.Logit(Y, X), sm.GLM(Y, X, sm.families.Binomial()), sm.RLM(Y, X)),
        *(sm.tsa.ARIMA(series, order=(1, 1, 1)), sm.tsa.AutoReg(series, 2), sm.tsa.VAR(X)),
        sm.tsa.SARIMAX(series, seasonal_order=(1, 0, 0, 4)),
        *(sm.tsa.ExponentialSmoothing(series, **seasonal), sm.tsa.ETSModel(series)),
    ):
        model.fit().save(str(folder / f"{type(model).__name__}.pkl"))
    dump(folder, auto=pmdarima.auto_arima(series, max_p=2, max_q=2))


@writer
def imblearn(folder: Path) -> None:
    from imblearn import combine, ensemble, over_sampling, pipeline, under_sampling
    from sklearn.linear_model import LogisticRegression

    samplers = [combine.SMOTEENN(), under_sampling.ClusterCentroids(), over_sampling.ADASYN()]
    dump(folder, samplers=[each for each in samplers if each.fit_resample(X, Y)])
    steps = pipeline.make_pipeline(over_sampling.SMOTE(), LogisticRegression())
    dump(folder, steps=steps.fit(X, Y), forest=ensemble.BalancedRandomForestClassifier(2).fit(X, Y))


@writer
def category_encoders(folder: Path) -> None:
    import category_encoders as encoders
    import pandas as pd

    frame = pd.DataFrame({"kind": list("abc") * 20})
    kinds = (encoders.TargetEncoder, encoders.BinaryEncoder, encoders.OneHotEncoder)
    dump(folder, encoders=[kind().fit(frame, Y) for kind in kinds])


@writer
def torch_geometric(folder: Path) -> None:
    import torch
    from torch_geometric import EdgeIndex
    from torch_geometric.data import Data, HeteroData, InMemoryDataset

    edges = torch.tensor([[0, 1], [1, 0]])
    graph, mixed = Data(x=torch.ones(2, 3), edge_index=edges), HeteroData()
    mixed["a"].x, mixed["a", "to", "a"].edge_index = graph.x, EdgeIndex(edges, sort_order="row")
    torch.save([graph, mixed], folder / "graphs.pt")
    InMemoryDataset.save([graph, graph], str(folder / "data.pt"))


@writer
def gensim(folder: Path) -> None:
    from gensim import corpora, models, similarities

    words = corpora.Dictionary(SENTENCES)
    bags = [words.doc2bow(each) for each in SENTENCES]
    tagged = [models.doc2vec.TaggedDocument(each, [0]) for each in SENTENCES]
    for model in (
        *(words, models.TfidfModel(bags), models.Phrases(SENTENCES), models.Doc2Vec(tagged)),
        *(kind(bags, id2word=words, num_topics=2) for kind in (models.LdaModel, models.LsiModel)),
        *(models.Word2Vec(SENTENCES), models.FastText(SENTENCES, bucket=10)),
        similarities.MatrixSimilarity(bags),
    ):
        model.save(str(folder / f"{type(model).__name__}.model"))


@writer
def nltk(folder: Path) -> None:
    import nltk
    from nltk import lm
    from sklearn.naive_bayes import BernoulliNB

    rows = [(dict.fromkeys(each, True), each[1]) for each in SENTENCES]
    tagged = [[(word, word[0]) for word in each] for each in SENTENCES]
    language = lm.Laplace(2)
    language.fit(*lm.preprocessing.padded_everygram_pipeline(2, SENTENCES))
    dump(
        folder,
        bayes=nltk.NaiveBayesClassifier.train(rows),
        maxent=nltk.MaxentClassifier.train(rows, max_iter=1),
        wrapped=nltk.SklearnClassifier(BernoulliNB()).train(rows),
        tagger=nltk.BigramTagger(tagged, backoff=nltk.DefaultTagger("x")),
        punkt=nltk.PunktSentenceTokenizer("The cat sat. A dog ran."),
        others=[language, nltk.PorterStemmer(), nltk.Tree.fromstring("(S (N cat))")],
    )


@writer
def langchain(folder: Path) -> None:
    from langchain_community.docstore.in_memory import InMemoryDocstore
    from langchain_core.documents import Document

    # The pair that FAISS.save_local pickles as index.pkl.
    dump(folder, index=(InMemoryDocstore({"a": Document("text", metadata={"page": 1})}), {0: "a"}))


@writer
def keras_text(folder: Path) -> None:
    from keras_preprocessing.text import Tokenizer

    tokenizer = Tokenizer()
    tokenizer.fit_on_texts(SENTENCES)
    dump(folder, tokenizer=tokenizer)


@writer
def fastai(folder: Path) -> None:
    import pandas as pd
    from fastai.tabular.all import Categorify, Normalize, TabularDataLoaders, tabular_learner
    from fastai.vision.all import ImageDataLoaders, Resize, accuracy, resnet18, vision_learner
    from fastai.vision.core import imagenet_stats

    pictures("pictures")
    options = {"valid": "val", "item_tfms": Resize(32), "bs": 4, "num_workers": 0}
    steps = [Normalize.from_stats(*imagenet_stats)]
    loaders = ImageDataLoaders.from_folder("pictures", batch_tfms=steps, **options)
    learner = vision_learner(loaders, resnet18, pretrained=False, metrics=accuracy)
    learner.fit(1)
    learner.export(folder / "vision.pkl")
    learner.save(folder / "weights")
    frame = pd.DataFrame({"kind": list("abc") * 20, "size": SERIES, "y": X[:, 1]})
    columns = {"cat_names": ["kind"], "cont_names": ["size"], "y_names": "y"}
    loaders = TabularDataLoaders.from_df(frame, procs=[Categorify, Normalize], bs=8, **columns)
    tabular_learner(loaders).export(folder / "tabular.pkl")


@writer
def pytorch_forecasting(folder: Path) -> None:
    import lightning
    import pandas as pd
    import pytorch_forecasting as forecasting

    frame = pd.DataFrame({"time": range(60), "value": SERIES, "group": "a"})
    data = forecasting.TimeSeriesDataSet(
        *(frame, "time", "value", ["group"]),
        max_encoder_length=4,
        static_categoricals=["group"],
        time_varying_unknown_reals=["value"],
        target_normalizer=forecasting.GroupNormalizer(groups=["group"], transformation="softplus"),
    )
    data.save(folder / "dataset.pt")
    dump(folder, parameters=data.get_parameters())
    trainer = lightning.Trainer(max_steps=1, logger=False)
    trainer.fit(forecasting.TemporalFusionTransformer.from_dataset(data), data.to_dataloader())
    trainer.save_checkpoint(folder / "model.ckpt")


@writer
def lightning(folder: Path) -> None:
    import torch
    import torchmetrics
    from lightning.pytorch import Trainer, callbacks, demos
    from lightning.pytorch.utilities.parsing import AttributeDict
    from omegaconf import OmegaConf

    metrics = torchmetrics.MetricCollection(
        [
            torchmetrics.Accuracy("binary"),
            torchmetrics.MeanSquaredError(),
            torchmetrics.AUROC("binary"),
        ]
    )
    model = demos.BoringModel()
    model.hparams.update(metrics=metrics, config=OmegaConf.create({"rate": [0.1]}))
    trainer = Trainer(max_steps=1, logger=False)
    trainer.fit(model)
    trainer.save_checkpoint(folder / "model.ckpt")
    keyed = {callbacks.ModelCheckpoint: {}, callbacks.EarlyStopping: {}}  # as before 1.5
    torch.save({"callbacks": keyed, "hyper_parameters": AttributeDict(rate=1)}, folder / "old.ckpt")


@writer
def mmengine(folder: Path) -> None:
    import torch
    from mmengine import ConfigDict, MessageHub
    from mmengine.runner import save_checkpoint
    from mmengine.structures import InstanceData

    hub = MessageHub("run")
    hub.update_scalar("loss", 0.5)
    state = {"message_hub": hub.state_dict(), "meta": ConfigDict(model={"depth": 1})}
    save_checkpoint(state, str(folder / "iter_1.pth"))
    dump(folder, results=InstanceData(scores=torch.ones(2)))


@writer
def pyannote(folder: Path) -> None:
    from pyannote.core import Annotation, Segment, SlidingWindow, SlidingWindowFeature

    speakers = Annotation()
    speakers[Segment(0, 1)] = "a"
    dump(
        folder,
        results=[speakers, speakers.get_timeline(), SlidingWindowFeature(X, SlidingWindow())],
    )


@writer
def networkx(folder: Path) -> None:
    import networkx

    graphs = [networkx.path_graph(3, kind) for kind in (networkx.Graph, networkx.MultiDiGraph)]
    views = [(graph.nodes, graph.edges, graph.adj, graph.degree) for graph in graphs]
    dump(folder, graphs=graphs, views=views)


@writer
def sphinx(folder: Path) -> None:
    from sphinx.cmd.build import main

    Path("conf.py").write_text("extensions = ['sphinx.ext.autodoc', 'sphinx.ext.viewcode']\n")
    page = "Title\n=====\n\n.. toctree::\n\n.. automodule:: textwrap\n   :members:\n\n* *item*\n"
    Path("index.rst").write_text(page)
    main(["-d", str(folder), ".", "html"])
