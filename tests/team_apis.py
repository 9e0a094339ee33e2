"""Clients of the REST APIs of a team's Prefect and MLflow servers."""

from datetime import datetime

import httpx

from projects import wait_for

FINAL_STATES = ("COMPLETED", "FAILED", "CRASHED", "CANCELLED")


class PrefectApi:
    """Prefect's REST API. A run is named by its id."""

    def __init__(self, environment):
        auth = tuple(environment["PREFECT_API_AUTH_STRING"].split(":"))
        self.http = httpx.Client(base_url=environment["PREFECT_API_URL"], auth=auth, timeout=60)

    def get(self, path):
        return self.http.get(path).raise_for_status().json()

    def post(self, path, /, **body):
        response = self.http.post(path, json=body).raise_for_status()
        return response.json() if response.content else None

    def delete(self, path):
        self.http.delete(path).raise_for_status()

    def deployment(self, name):
        return self.get(f"/deployments/name/{name}")

    def submit(self, deployment, /, **parameters):
        path = f"/deployments/{self.deployment(deployment)['id']}/create_flow_run"
        return self.post(path, parameters=parameters)["id"]

    def state(self, run):
        return self.get(f"/flow_runs/{run}")["state"]

    def finish(self, run, wanted="COMPLETED", seconds=800):
        """Wait until the run is in the state `wanted`, and return that state. Any other end fails the test."""
        wait_for(lambda: self.state(run)["type"] in (wanted, *FINAL_STATES), seconds, 0.5)
        state = self.state(run)
        assert state["type"] == wanted, f"{state['message']}\n{self.log(run)[-3000:]}"
        return state

    def runs(self, flow):
        """Return the runs of a flow that a worker has taken, oldest first."""
        taken = {"state": {"type": {"not_any_": ["SCHEDULED"]}}}
        runs = self.post("/flow_runs/filter", flows={"name": {"any_": [flow]}}, flow_runs=taken)
        return sorted(runs, key=lambda run: datetime.fromisoformat(run["created"]))

    def tasks(self, run):
        return {task["name"]: task for task in self.post("/task_runs/filter", flow_runs={"id": {"any_": [run]}})}

    def log(self, run):
        lines = []
        while page := self.post(
            "/logs/filter", logs={"flow_run_id": {"any_": [run]}}, sort="TIMESTAMP_ASC", offset=len(lines)
        ):
            lines += page
        return "\n".join(line["message"] for line in lines)

    def wait_for_log(self, run, words):
        """A run's log is sent in batches, so its last lines can arrive after its final state."""
        wait_for(lambda: words in self.log(run), 60, 0.5)

    def artifacts(self, run):
        return self.post("/artifacts/filter", flow_runs={"id": {"any_": [run]}})


class MlflowApi:
    """MLflow's REST API, as its administrator."""

    def __init__(self, environment):
        auth = environment["MLFLOW_TRACKING_USERNAME"], environment["MLFLOW_TRACKING_PASSWORD"]
        self.options = {"auth": auth, "timeout": 60}
        self.url = f"{environment['MLFLOW_TRACKING_URI']}/api/2.0/mlflow"

    def get(self, path, /, **query):
        return httpx.get(f"{self.url}/{path}", params=query, **self.options).raise_for_status().json()

    def post(self, path, /, **body):
        return httpx.post(f"{self.url}/{path}", json=body, **self.options).raise_for_status().json()

    def versions(self, name="gema"):
        """Return a model's versions, oldest first."""
        versions = self.get("model-versions/search", filter=f"name = '{name}'").get("model_versions", [])
        return sorted(versions, key=lambda version: int(version["version"]))

    def version_tags(self, number):
        return {tag["key"]: tag["value"] for tag in self.versions()[number - 1]["tags"]}

    def runs(self):
        experiments = self.post("experiments/search", max_results=100)["experiments"]
        ids = [experiment["experiment_id"] for experiment in experiments]
        return self.post("runs/search", experiment_ids=ids).get("runs", [])

    def champion_alias(self):
        return int(self.get("registered-models/alias", name="gema", alias="champion")["model_version"]["version"])

    def move_champion_alias(self, number):
        """Move the alias as MLflow's UI does."""
        self.post("registered-models/alias", name="gema", alias="champion", version=str(number))

    def copy_version_of_other(self):
        """Copy other/1 to the model gema as the UI's Promote button does, and return its new number."""
        (original,) = self.versions("other")
        fields = {"source": "models:/other/1", "run_id": original["run_id"], "tags": original["tags"]}
        return int(self.post("model-versions/create", name="gema", **fields)["model_version"]["version"])
