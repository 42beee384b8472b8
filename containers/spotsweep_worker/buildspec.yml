# What CodeBuild runs. The flow sets IMAGE and BASE_IMAGE. The build and the push are retried, since transfers fail.
version: 0.2
env:
  shell: bash
phases:
  build:
    commands:
      - |
        retry() { "$@" || { sleep 5; "$@"; } || { sleep 30; "$@"; }; }
        retry docker build --network host --build-arg "BASE_IMAGE=$BASE_IMAGE" --tag "$IMAGE" . &&
          aws ecr get-login-password | docker login --username AWS --password-stdin "${IMAGE%%/*}" &&
          retry docker push "$IMAGE"
