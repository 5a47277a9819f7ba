"""The entry point of a SageMaker training container, behind `prefect-horovod sagemaker`."""
