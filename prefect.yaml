# The team's deployments. `threatscope team setup` applies this file; run it again after a change.
# Run one by hand with `prefect deployment run train/team --watch`.

build:
  # Git's origin and the current branch. Uncommitted or unpushed changes are refused.
  - threatscope.flows.deployed_from:
      id: origin

pull:
  - prefect.deployments.steps.git_clone:
      repository: "{{ origin.url }}"
      branch: "{{ origin.branch }}"

definitions:
  # A run with this tag is marked as crashed when it misses three heartbeats.
  tags: &tags [threatscope]
  heartbeat: &heartbeat
    env:
      PREFECT_FLOWS_HEARTBEAT_FREQUENCY: "30"
  # The flows that change the project take turns in this queue.
  pipeline: &pipeline
    name: cpu
    work_queue_name: pipeline
    job_variables: *heartbeat

deployments:
  - name: team
    entrypoint: flows/pipeline.py:validate
    tags: *tags
    work_pool: *pipeline

  - name: team
    entrypoint: flows/pipeline.py:train
    tags: *tags
    work_pool: *pipeline

  - name: team
    entrypoint: flows/study.py:study
    tags: *tags
    work_pool: *pipeline

  - name: team
    entrypoint: flows/retrain.py:retrain
    tags: *tags
    work_pool: *pipeline
    schedules:
      - slug: nightly
        cron: "0 2 * * *"
        timezone: UTC
    parameters:
      inboxes: [] # Such as [{dataset: xray, source: "s3://scans/labelled"}].
      may_promote: [] # The models that a pass promotes with no one asked.
      ask: false # Whether to wait in Prefect's UI for approval of the others.

  - name: team
    entrypoint: flows/drift.py:drift
    tags: *tags
    work_pool:
      name: cpu
      job_variables: *heartbeat
    schedules:
      - slug: hourly
        cron: "0 * * * *"
        active: false # Until it has something to watch.
    parameters:
      servers: [] # Such as ["http://127.0.0.1:8000"].

  # Runs the stages that have `meta: {pool: gpu}` in dvc.yaml. They bring their own code, so it pulls nothing.
  - name: gpu
    entrypoint: threatscope.flows.run_stage
    pull: []
    build: []
    tags: *tags
    work_pool:
      name: gpu
      job_variables: *heartbeat
