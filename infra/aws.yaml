AWSTemplateFormatVersion: "2010-09-09"
Description: >-
  threatscope: a bucket, and an ECS cluster whose GPU instances exist only while a stage trains.
  Then run `threatscope team setup --aws-stack NAME`.

Parameters:
  Image:
    Type: String
    Description: The image of infra/Dockerfile, in ECR.
  Vpc:
    Type: AWS::EC2::VPC::Id
  Subnets:
    Type: List<AWS::EC2::Subnet::Id>
    Description: Private subnets that can reach Prefect, MLflow, S3 and ECR.
  PrefectApiUrl:
    Type: String
    AllowedPattern: "https://[^@]+"
  TrackingUri:
    Type: String
    AllowedPattern: "https://[^@]+"
  SecretArn:
    Type: String
    Description: >-
      A secret in Secrets Manager, whose JSON has PREFECT_API_AUTH_STRING, MLFLOW_TRACKING_USERNAME and
      MLFLOW_TRACKING_PASSWORD.
    AllowedPattern: "arn:.+:secretsmanager:.+"
  InstanceType:
    Type: String
    Default: g5.xlarge
  MostInstances:
    Type: Number
    Default: 4
  TaskCpu:
    Type: Number
    Default: 4096
  TaskMemory:
    Type: Number
    Default: 14336
    Description: In MiB, and less than the instance has.
  MachineImage:
    Type: AWS::SSM::Parameter::Value<AWS::EC2::Image::Id>
    Default: /aws/service/ecs/optimized-ami/amazon-linux-2023/gpu/recommended/image_id

Resources:
  Bucket:
    Type: AWS::S3::Bucket
    DeletionPolicy: Retain
    UpdateReplacePolicy: Retain
    Properties:
      PublicAccessBlockConfiguration:
        {BlockPublicAcls: true, BlockPublicPolicy: true, IgnorePublicAcls: true, RestrictPublicBuckets: true}

  BucketAccess:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: [s3:ListBucket, s3:GetBucketLocation]
            Resource: !GetAtt Bucket.Arn
          - Effect: Allow
            Action: [s3:GetObject, s3:PutObject, s3:AbortMultipartUpload]
            Resource: !Sub ${Bucket.Arn}/*
          # Versioned data is never deleted.
          - Effect: Allow
            Action: s3:DeleteObject
            Resource: !Sub ${Bucket.Arn}/jobs/*

  LogGroup:
    Type: AWS::Logs::LogGroup
    Properties:
      RetentionInDays: 90

  Cluster:
    Type: AWS::ECS::Cluster

  NoInbound:
    Type: AWS::EC2::SecurityGroup
    Properties:
      GroupDescription: Workers call out, and nothing calls in.
      VpcId: !Ref Vpc

  InstanceRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement: [{Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: "sts:AssumeRole"}]
      ManagedPolicyArns:
        - !Sub arn:${AWS::Partition}:iam::aws:policy/service-role/AmazonEC2ContainerServiceforEC2Role

  InstanceProfile:
    Type: AWS::IAM::InstanceProfile
    Properties:
      Roles: [!Ref InstanceRole]

  LaunchTemplate:
    Type: AWS::EC2::LaunchTemplate
    Properties:
      LaunchTemplateData:
        ImageId: !Ref MachineImage
        InstanceType: !Ref InstanceType
        IamInstanceProfile: {Name: !Ref InstanceProfile}
        SecurityGroupIds: [!Ref NoInbound]
        MetadataOptions: {HttpTokens: required}
        BlockDeviceMappings:
          - {DeviceName: /dev/xvda, Ebs: {VolumeSize: 300, VolumeType: gp3, Encrypted: true}}
        UserData:
          Fn::Base64: !Sub |
            #!/bin/sh
            echo ECS_CLUSTER=${Cluster} >> /etc/ecs/ecs.config

  Instances:
    Type: AWS::AutoScaling::AutoScalingGroup
    Properties:
      MinSize: "0"
      MaxSize: !Ref MostInstances
      NewInstancesProtectedFromScaleIn: true
      VPCZoneIdentifier: !Ref Subnets
      LaunchTemplate:
        LaunchTemplateId: !Ref LaunchTemplate
        Version: !GetAtt LaunchTemplate.LatestVersionNumber

  CapacityProvider:
    Type: AWS::ECS::CapacityProvider
    Properties:
      Name: !Sub gpu-${AWS::StackName}
      AutoScalingGroupProvider:
        AutoScalingGroupArn: !Ref Instances
        ManagedScaling: {Status: ENABLED, TargetCapacity: 100} # No spare instance, so an idle pool has none.
        ManagedTerminationProtection: ENABLED

  ClusterCapacity:
    Type: AWS::ECS::ClusterCapacityProviderAssociations
    Properties:
      Cluster: !Ref Cluster
      CapacityProviders: [!Ref CapacityProvider]
      DefaultCapacityProviderStrategy: [{CapacityProvider: !Ref CapacityProvider, Weight: 1}]

  TaskRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement: [{Effect: Allow, Principal: {Service: ecs-tasks.amazonaws.com}, Action: "sts:AssumeRole"}]
      ManagedPolicyArns: [!Ref BucketAccess]

  ExecutionRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement: [{Effect: Allow, Principal: {Service: ecs-tasks.amazonaws.com}, Action: "sts:AssumeRole"}]
      ManagedPolicyArns:
        - !Sub arn:${AWS::Partition}:iam::aws:policy/service-role/AmazonECSTaskExecutionRolePolicy
      Policies:
        - PolicyName: secret
          PolicyDocument:
            Version: "2012-10-17"
            Statement: [{Effect: Allow, Action: "secretsmanager:GetSecretValue", Resource: !Ref SecretArn}]

  # Prefect's ECS worker has no GPU. It waits for work, and starts a task for each stage.
  LauncherRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement: [{Effect: Allow, Principal: {Service: ecs-tasks.amazonaws.com}, Action: "sts:AssumeRole"}]
      Policies:
        - PolicyName: launch
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: [ecs:RunTask, ecs:StopTask, ecs:DescribeTasks]
                Resource: "*"
                Condition: {ArnEquals: {"ecs:cluster": !GetAtt Cluster.Arn}}
              - Effect: Allow
                Action:
                  - ecs:RegisterTaskDefinition
                  - ecs:DeregisterTaskDefinition
                  - ecs:DescribeTaskDefinition
                  - ecs:TagResource
                Resource: "*"
              - Effect: Allow
                Action: iam:PassRole
                Resource: [!GetAtt TaskRole.Arn, !GetAtt ExecutionRole.Arn]

  LauncherTask:
    Type: AWS::ECS::TaskDefinition
    Properties:
      RequiresCompatibilities: [FARGATE]
      NetworkMode: awsvpc
      Cpu: "256"
      Memory: "1024"
      TaskRoleArn: !GetAtt LauncherRole.Arn
      ExecutionRoleArn: !GetAtt ExecutionRole.Arn
      ContainerDefinitions:
        - Name: launcher
          Image: !Ref Image
          Command: [prefect, worker, start, --pool, gpu, --type, ecs, --install-policy, never]
          Environment: [{Name: PREFECT_API_URL, Value: !Ref PrefectApiUrl}]
          Secrets: [{Name: PREFECT_API_AUTH_STRING, ValueFrom: !Sub "${SecretArn}:PREFECT_API_AUTH_STRING::"}]
          LogConfiguration:
            LogDriver: awslogs
            Options: {awslogs-group: !Ref LogGroup, awslogs-region: !Ref AWS::Region, awslogs-stream-prefix: launcher}

  Launcher:
    Type: AWS::ECS::Service
    Properties:
      Cluster: !Ref Cluster
      TaskDefinition: !Ref LauncherTask
      DesiredCount: 1
      LaunchType: FARGATE
      NetworkConfiguration:
        AwsvpcConfiguration: {Subnets: !Ref Subnets, SecurityGroups: [!Ref NoInbound]}

Outputs:
  Bucket: {Value: !Ref Bucket}
  BucketAccess: {Value: !Ref BucketAccess, Description: "Attach it to users, CPU workers and the MLflow server."}
  Cluster: {Value: !Ref Cluster}
  CapacityProvider: {Value: !Sub "gpu-${AWS::StackName}"}
  TaskRole: {Value: !GetAtt TaskRole.Arn}
  ExecutionRole: {Value: !GetAtt ExecutionRole.Arn}
  LogGroup: {Value: !Ref LogGroup}
  Image: {Value: !Ref Image}
  Secret: {Value: !Ref SecretArn}
  TrackingUri: {Value: !Ref TrackingUri}
  TaskCpu: {Value: !Ref TaskCpu}
  TaskMemory: {Value: !Ref TaskMemory}
