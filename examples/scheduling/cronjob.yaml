# One retraining cycle at 03:00, with all its state on gs://. Needs Kubernetes 1.31.
# Name your image and bucket, then: kubectl apply --filename cronjob.yaml
# For a GPU, use the image built with GPU=true, and add `nvidia.com/gpu: 1` to the limits.
#
# The ServiceAccount needs access to the bucket. Mount credentials from a Secret, and name their
# file in GOOGLE_APPLICATION_CREDENTIALS. Or, on GKE with Workload Identity Federation, and in the
# namespace `default`:
#   POOL="projects/$PROJECT_NUMBER/locations/global/workloadIdentityPools/$PROJECT.svc.id.goog"
#   gcloud storage buckets add-iam-policy-binding gs://my-bucket --role roles/storage.objectUser \
#       --member "principal://iam.googleapis.com/$POOL/subject/ns/default/sa/tokenloom"
apiVersion: v1
kind: ServiceAccount
metadata:
  name: tokenloom
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: tokenloom-recipe
data:
  recipe.yaml: |
    out: gs://my-bucket/news
    prepare: {inputs: [gs://my-bucket/raw], tokenizer: "train:4096", seq_len: 128}
    train: {model: tiny, steps: 1000}
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: tokenloom-retrain
spec:
  schedule: "0 3 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  startingDeadlineSeconds: 21600  # a start that is 6 hours late waits for the next night
  jobTemplate:
    spec:
      # Under Forbid, a Job that hangs or never gets a node would keep every later one from starting.
      activeDeadlineSeconds: 82800  # 23 hours; the next night goes on from the checkpoint
      backoffLimit: 2  # a retry goes on from the newest checkpoint
      podFailurePolicy:
        rules:
          - action: Ignore  # an eviction uses up no retry
            onPodConditions: [{type: DisruptionTarget}]
          - action: FailJob  # the candidate was refused (3), or another cycle is running (4)
            onExitCodes: {operator: In, values: [3, 4]}
      template:
        spec:
          restartPolicy: Never
          serviceAccountName: tokenloom
          terminationGracePeriodSeconds: 300  # to finish a step and save
          securityContext: {runAsNonRoot: true}
          containers:
            - name: retrain
              image: my-registry/tokenloom-trainer:0.4.0
              args: [retrain, /recipe/recipe.yaml]
              resources:
                requests: {cpu: "2", memory: 4Gi}
              volumeMounts: [{name: recipe, mountPath: /recipe, readOnly: true}]
          volumes: [{name: recipe, configMap: {name: tokenloom-recipe}}]
