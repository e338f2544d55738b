#!/bin/sh
# Have Cloud Scheduler launch the Flex Template at 02:00, to add what is new in gs://BUCKET/raw.
# docs/docker.md builds the template.
#
# ACCOUNT is a service account that both launches and runs the job, so it needs the roles of both,
# as docs/clusters.md lists them. Whoever runs this script needs roles/cloudscheduler.admin, and
# roles/iam.serviceAccountUser on ACCOUNT. Without stagingLocation, Dataflow would use a bucket of
# its own, on which ACCOUNT has no rights. Cloud Scheduler learns only whether the launch was
# accepted, so set alerts on the Dataflow job.
set -eu
: "${PROJECT:?}" "${REGION:?}" "${BUCKET:?}" "${IMAGE:?}" "${ACCOUNT:?}"

# Dataflow refuses a launch while a job of the same name is active.
body=$(cat <<JSON
{"launchParameter": {
  "jobName": "tokenloom-nightly",
  "containerSpecGcsPath": "gs://$BUCKET/templates/tokenloom.json",
  "parameters": {
    "input": "gs://$BUCKET/raw",
    "out": "gs://$BUCKET/news/dataset",
    "settings": "--tokenizer train:4096 --seq-len 128",
    "sdk_container_image": "$IMAGE"
  },
  "environment": {
    "serviceAccountEmail": "$ACCOUNT",
    "stagingLocation": "gs://$BUCKET/staging",
    "tempLocation": "gs://$BUCKET/temp"
  }
}}
JSON
)

gcloud scheduler jobs create http tokenloom-nightly --project="$PROJECT" --location="$REGION" \
    --schedule="0 2 * * *" --time-zone=Etc/UTC \
    --uri="https://dataflow.googleapis.com/v1b3/projects/$PROJECT/locations/$REGION/flexTemplates:launch" \
    --http-method=POST --headers=Content-Type=application/json --message-body="$body" \
    --oauth-service-account-email="$ACCOUNT"
