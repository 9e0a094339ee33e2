"""The metrics that /metrics gives to Prometheus. docs/serving.md lists them."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from threatscope.serving.model_reloading import ModelReloader

_SECONDS = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10)


class Metrics(Collector):
    """One server's counters and gauges, in a registry of their own."""

    def __init__(self, served: ModelReloader) -> None:
        self.served = served
        self.registry = registry = CollectorRegistry()
        self.decisions = Counter("threatscope_decisions", "Images decided.", ["model", "decision"], registry=registry)
        self.unit_decisions = Counter(
            "threatscope_unit_decisions", "Units decided.", ["model", "decision"], registry=registry
        )
        self.log_up = Gauge("threatscope_log_up", "Whether the decision log can be written.", registry=registry)
        self.reasons = Counter(
            "threatscope_reasons", "Images that the model could not judge.", ["model", "reason"], registry=registry
        )
        self.refused = Counter("threatscope_refused", "Requests refused.", ["status"], registry=registry)
        self.shadowed = Counter(
            "threatscope_shadow_decisions",
            "The served decision beside the shadow's, which is `skipped` when it was busy.",
            ["shadow", "served", "decision"],
            registry=registry,
        )
        self.seconds = Histogram("threatscope_seconds", "From upload to decision.", buckets=_SECONDS, registry=registry)
        self.queued = Gauge("threatscope_queued", "Ordinary images that wait or run.", registry=registry)
        self.queued_large = Gauge("threatscope_queued_large", "Large images that wait or run.", registry=registry)
        self.uploading = Gauge("threatscope_uploading", "Uploads that are still arriving.", registry=registry)
        self.upload_bytes = Gauge("threatscope_upload_bytes", "Memory held for uploads.", registry=registry)
        self.pixel_bytes = Gauge("threatscope_pixel_bytes", "Memory reserved for decoded images.", registry=registry)
        ProcessCollector(registry=registry)
        registry.register(self)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        """Yield the metrics that are read afresh at each scrape: the model in service, and drift."""
        detector, drift = self.served.current
        model = GaugeMetricFamily("threatscope_model", "The model in service.", labels=["model", "bundle"])
        model.add_metric([detector.version, detector.bundle.sha256], 1)
        yield model
        yield GaugeMetricFamily(
            "threatscope_registry_up", "Whether the last look-up worked.", self.served.is_registry_up
        )
        sources = drift.report()["sources"]
        for name, key, about in (
            ("threatscope_recent_mean", "mean", "A statistic's mean over a source's recent images."),
            ("threatscope_drift_distance", "distance", "From 0 to 1: how far they lie from the validation images."),
            ("threatscope_drifted", "drifted", "1 if that distance is large and significant."),
        ):
            family = GaugeMetricFamily(name, about, labels=["source", "statistic"])
            for source, source_report in sources.items():
                for statistic, comparison in source_report["statistics"].items():
                    family.add_metric([source, statistic], float(comparison[key]))
            yield family
