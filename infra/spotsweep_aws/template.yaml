AWSTemplateFormatVersion: "2010-09-09"
Description: spotsweep - the network, key, bucket, registry, builder, supervisor and roles that sweeps run in. Nothing in it trains.

Parameters:
  Network:
    Description: public and private make a VPC; existing uses VpcId and SubnetIds.
    Type: String
    AllowedValues: [public, private, existing]
    Default: public
  Zones:
    Description: Three availability zones for the new VPC.
    Type: CommaDelimitedList
  ZoneD:
    Description: With ZoneE and ZoneF, further zones for the new VPC, if the region has them.
    Type: String
    Default: ""
  ZoneE:
    Type: String
    Default: ""
  ZoneF:
    Type: String
    Default: ""
  VpcId:
    Type: String
    Default: ""
  SubnetIds:
    Description: Separated by commas. They must reach S3 and ECR.
    Type: String
    Default: ""
  DatabasePort:
    Description: A port that workers may connect to besides 443, for search.storage.
    Type: String
    Default: ""
  DataBucket:
    Description: Another bucket that the runner may read images from.
    Type: String
    Default: ""
  PermissionsBoundary:
    Description: The ARN of a policy that bounds every role here.
    Type: String
    Default: ""
  DeploySubject:
    Description: The whole GitHub OIDC subject that may deploy. Empty for no such role.
    Type: String
    Default: ""
    AllowedPattern: "[^*?]*"
  RunSubject:
    Description: The whole GitHub OIDC subject that may run sweeps. Empty for no such role.
    Type: String
    Default: ""
    AllowedPattern: "[^*?]*"
  OidcProviderArn:
    Description: GitHub's OIDC provider, if the account already has it.
    Type: String
    Default: ""
  KeptKey:
    Description: The ARN of the key that an earlier stack of this name has left. Empty for a new key.
    Type: String
    Default: ""

Conditions:
  NewVpc: !Not [!Equals [!Ref Network, existing]]
  HasZoneD: !And [{Condition: NewVpc}, !Not [!Equals [!Ref ZoneD, ""]]]
  HasZoneE: !And [{Condition: NewVpc}, !Not [!Equals [!Ref ZoneE, ""]]]
  HasZoneF: !And [{Condition: NewVpc}, !Not [!Equals [!Ref ZoneF, ""]]]
  NewKey: !Equals [!Ref KeptKey, ""]
  Public: !Equals [!Ref Network, public]
  Private: !Equals [!Ref Network, private]
  HasDatabase: !Not [!Equals [!Ref DatabasePort, ""]]
  HasDataBucket: !Not [!Equals [!Ref DataBucket, ""]]
  Bounded: !Not [!Equals [!Ref PermissionsBoundary, ""]]
  CiDeploys: !Not [!Equals [!Ref DeploySubject, ""]]
  CiRuns: !Not [!Equals [!Ref RunSubject, ""]]
  NewProvider: !And
    - !Equals [!Ref OidcProviderArn, ""]
    - !Or [!Condition CiDeploys, !Condition CiRuns]

Resources:
  # The network. A public one costs nothing while idle; a private one pays for its ECR endpoints.
  Vpc:
    Type: AWS::EC2::VPC
    Condition: NewVpc
    Properties: {CidrBlock: 10.77.0.0/16, EnableDnsHostnames: true, EnableDnsSupport: true}
  SubnetA:
    Type: AWS::EC2::Subnet
    Condition: NewVpc
    Properties: {VpcId: !Ref Vpc, CidrBlock: 10.77.0.0/20, AvailabilityZone: !Select [0, !Ref Zones]}
  SubnetB:
    Type: AWS::EC2::Subnet
    Condition: NewVpc
    Properties: {VpcId: !Ref Vpc, CidrBlock: 10.77.16.0/20, AvailabilityZone: !Select [1, !Ref Zones]}
  SubnetC:
    Type: AWS::EC2::Subnet
    Condition: NewVpc
    Properties: {VpcId: !Ref Vpc, CidrBlock: 10.77.32.0/20, AvailabilityZone: !Select [2, !Ref Zones]}
  SubnetD:
    Type: AWS::EC2::Subnet
    Condition: HasZoneD
    Properties: {VpcId: !Ref Vpc, CidrBlock: 10.77.48.0/20, AvailabilityZone: !Ref ZoneD}
  SubnetE:
    Type: AWS::EC2::Subnet
    Condition: HasZoneE
    Properties: {VpcId: !Ref Vpc, CidrBlock: 10.77.64.0/20, AvailabilityZone: !Ref ZoneE}
  SubnetF:
    Type: AWS::EC2::Subnet
    Condition: HasZoneF
    Properties: {VpcId: !Ref Vpc, CidrBlock: 10.77.80.0/20, AvailabilityZone: !Ref ZoneF}
  Routes:
    Type: AWS::EC2::RouteTable
    Condition: NewVpc
    Properties: {VpcId: !Ref Vpc}
  RoutesA:
    Type: AWS::EC2::SubnetRouteTableAssociation
    Condition: NewVpc
    Properties: {RouteTableId: !Ref Routes, SubnetId: !Ref SubnetA}
  RoutesB:
    Type: AWS::EC2::SubnetRouteTableAssociation
    Condition: NewVpc
    Properties: {RouteTableId: !Ref Routes, SubnetId: !Ref SubnetB}
  RoutesC:
    Type: AWS::EC2::SubnetRouteTableAssociation
    Condition: NewVpc
    Properties: {RouteTableId: !Ref Routes, SubnetId: !Ref SubnetC}
  RoutesD:
    Type: AWS::EC2::SubnetRouteTableAssociation
    Condition: HasZoneD
    Properties: {RouteTableId: !Ref Routes, SubnetId: !Ref SubnetD}
  RoutesE:
    Type: AWS::EC2::SubnetRouteTableAssociation
    Condition: HasZoneE
    Properties: {RouteTableId: !Ref Routes, SubnetId: !Ref SubnetE}
  RoutesF:
    Type: AWS::EC2::SubnetRouteTableAssociation
    Condition: HasZoneF
    Properties: {RouteTableId: !Ref Routes, SubnetId: !Ref SubnetF}
  Gateway:
    Type: AWS::EC2::InternetGateway
    Condition: Public
  GatewayAttachment:
    Type: AWS::EC2::VPCGatewayAttachment
    Condition: Public
    Properties: {VpcId: !Ref Vpc, InternetGatewayId: !Ref Gateway}
  InternetRoute:
    Type: AWS::EC2::Route
    Condition: Public
    DependsOn: GatewayAttachment
    Properties: {RouteTableId: !Ref Routes, DestinationCidrBlock: 0.0.0.0/0, GatewayId: !Ref Gateway}
  S3Endpoint:
    Type: AWS::EC2::VPCEndpoint
    Condition: NewVpc
    Properties:
      VpcId: !Ref Vpc
      VpcEndpointType: Gateway
      ServiceName: !Sub com.amazonaws.${AWS::Region}.s3
      RouteTableIds: [!Ref Routes]
  EcrApiEndpoint:
    Type: AWS::EC2::VPCEndpoint
    Condition: Private
    Properties:
      VpcId: !Ref Vpc
      VpcEndpointType: Interface
      ServiceName: !Sub com.amazonaws.${AWS::Region}.ecr.api
      PrivateDnsEnabled: true
      SubnetIds: [!Ref SubnetA, !Ref SubnetB, !Ref SubnetC]
      SecurityGroupIds: [!GetAtt EndpointGroup.GroupId]
  EcrRegistryEndpoint:
    Type: AWS::EC2::VPCEndpoint
    Condition: Private
    Properties:
      VpcId: !Ref Vpc
      VpcEndpointType: Interface
      ServiceName: !Sub com.amazonaws.${AWS::Region}.ecr.dkr
      PrivateDnsEnabled: true
      SubnetIds: [!Ref SubnetA, !Ref SubnetB, !Ref SubnetC]
      SecurityGroupIds: [!GetAtt EndpointGroup.GroupId]
  EndpointGroup:
    Type: AWS::EC2::SecurityGroup
    Condition: Private
    Properties:
      GroupDescription: spotsweep endpoints
      VpcId: !Ref Vpc
      SecurityGroupIngress:
        - {Description: HTTPS from the VPC, IpProtocol: tcp, FromPort: 443, ToPort: 443, CidrIp: 10.77.0.0/16}
  WorkerGroup:
    Type: AWS::EC2::SecurityGroup
    Metadata:
      cfn-lint:
        config:
          ignore_checks: [W1030]  # VpcId is empty only when it is not used.
    Properties:
      GroupDescription: spotsweep workers, with no ingress
      VpcId: !If [NewVpc, !Ref Vpc, !Ref VpcId]
      SecurityGroupEgress:
        - {Description: S3 and ECR, IpProtocol: tcp, FromPort: 443, ToPort: 443, CidrIp: 0.0.0.0/0}
  DatabaseEgress:
    Type: AWS::EC2::SecurityGroupEgress
    Condition: HasDatabase
    Properties:
      Description: The database of the study
      GroupId: !GetAtt WorkerGroup.GroupId
      IpProtocol: tcp
      FromPort: !Ref DatabasePort
      ToPort: !Ref DatabasePort
      CidrIp: 0.0.0.0/0

  # Storage. The bucket holds results and logs, and outlives the stack together with its key.
  Key:
    Type: AWS::KMS::Key
    Condition: NewKey
    DeletionPolicy: RetainExceptOnCreate
    UpdateReplacePolicy: Retain
    Metadata:
      checkov:
        skip:
          - id: CKV_AWS_33
            comment: The wildcard is limited to this account, through EC2. The spot role cannot be named before it exists.
    Properties:
      Description: !Sub Results, logs, volumes and images of the ${AWS::StackName} stack
      EnableKeyRotation: true
      KeyPolicy:
        Version: "2012-10-17"
        Statement:
          - Sid: IamPoliciesDecide
            Effect: Allow
            Principal: {AWS: !Sub "arn:${AWS::Partition}:iam::${AWS::AccountId}:root"}
            Action: kms:*
            Resource: "*"
          - Sid: EbsInThisAccount
            Effect: Allow
            Principal: {AWS: "*"}
            Action: ["kms:CreateGrant", "kms:Decrypt", "kms:DescribeKey", "kms:Encrypt", "kms:GenerateDataKey*", "kms:ReEncrypt*"]
            Resource: "*"
            Condition:
              StringEquals:
                kms:CallerAccount: !Ref AWS::AccountId
                kms:ViaService: !Sub ec2.${AWS::Region}.amazonaws.com
  Bucket:
    Type: AWS::S3::Bucket
    DeletionPolicy: RetainExceptOnCreate
    UpdateReplacePolicy: Retain
    Metadata:
      checkov:
        skip:
          - {id: CKV_AWS_18, comment: Access logs would need a second bucket. CloudTrail data events serve where required.}
          - {id: CKV_AWS_21, comment: Versions would keep and bill every superseded checkpoint.}
    Properties:
      BucketEncryption:
        ServerSideEncryptionConfiguration:
          - BucketKeyEnabled: true
            ServerSideEncryptionByDefault: {SSEAlgorithm: "aws:kms", KMSMasterKeyID: !If [NewKey, !GetAtt Key.Arn, !Ref KeptKey]}
      PublicAccessBlockConfiguration:
        {BlockPublicAcls: true, BlockPublicPolicy: true, IgnorePublicAcls: true, RestrictPublicBuckets: true}
      LifecycleConfiguration:
        Rules:
          - {Id: unfinished-uploads, Status: Enabled, AbortIncompleteMultipartUpload: {DaysAfterInitiation: 1}}
          - {Id: prepared-data, Status: Enabled, Prefix: spotsweep-cache/, ExpirationInDays: 30}
  BucketPolicy:
    Type: AWS::S3::BucketPolicy
    Properties:
      Bucket: !Ref Bucket
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Sid: OnlyOverTls
            Effect: Deny
            Principal: "*"
            Action: s3:*
            Resource: [!GetAtt Bucket.Arn, !Sub "${Bucket.Arn}/*"]
            Condition: {Bool: {"aws:SecureTransport": "false"}}
          - Sid: NoOtherKey
            Effect: Deny
            Principal: "*"
            Action: s3:PutObject
            Resource: !Sub ${Bucket.Arn}/*
            Condition:
              "Null": {"s3:x-amz-server-side-encryption": "false"}
              StringNotEquals: {"s3:x-amz-server-side-encryption-aws-kms-key-id": !If [NewKey, !GetAtt Key.Arn, !Ref KeptKey]}
  Repository:
    Type: AWS::ECR::Repository
    Properties:
      EmptyOnDelete: true
      EncryptionConfiguration: {EncryptionType: KMS, KmsKey: !If [NewKey, !GetAtt Key.Arn, !Ref KeptKey]}
      ImageScanningConfiguration: {ScanOnPush: true}
      ImageTagMutability: IMMUTABLE
      LifecyclePolicy:
        # An image of dependencies has gigabytes. A worker's image shares those, and adds kilobytes.
        LifecyclePolicyText: >-
          {"rules": [{"rulePriority": 1, "action": {"type": "expire"}, "selection": {"tagStatus": "tagged",
          "tagPrefixList": ["dependencies-"], "countType": "imageCountMoreThan", "countNumber": 4}},
          {"rulePriority": 2, "action": {"type": "expire"},
          "selection": {"tagStatus": "any", "countType": "imageCountMoreThan", "countNumber": 24}}]}

  # What builds the image of dependencies when the user's computer cannot. It costs nothing while idle.
  Builder:
    Type: AWS::CodeBuild::Project
    Properties:
      Name: !Sub ${AWS::StackName}-builder
      ServiceRole: !GetAtt BuilderRole.Arn
      Source: {Type: S3, Location: !Sub "${Bucket}/spotsweep-cache/builds/source.zip"}  # Each build names its own.
      Artifacts: {Type: NO_ARTIFACTS}
      Environment:
        Type: LINUX_CONTAINER
        ComputeType: BUILD_GENERAL1_MEDIUM
        Image: aws/codebuild/amazonlinux-x86_64-standard:5.0
        PrivilegedMode: true  # For Docker.
      TimeoutInMinutes: 45
      QueuedTimeoutInMinutes: 30
      LogsConfig: {CloudWatchLogs: {Status: ENABLED, GroupName: !Ref Logs}}
  BuilderRole:
    Type: AWS::IAM::Role
    Properties:
      PermissionsBoundary: !If [Bounded, !Ref PermissionsBoundary, !Ref "AWS::NoValue"]
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: {Service: codebuild.amazonaws.com}
            Action: sts:AssumeRole
            Condition: {StringEquals: {"aws:SourceAccount": !Ref "AWS::AccountId"}}
      Policies:
        - PolicyName: build
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: ["s3:GetObject", "s3:GetObjectVersion"]
                Resource: !Sub ${Bucket.Arn}/spotsweep-cache/builds/*
              - Effect: Allow
                Action: ["s3:GetBucketAcl", "s3:GetBucketLocation", "s3:ListBucket"]
                Resource: !GetAtt Bucket.Arn
              - {Effect: Allow, Action: "kms:Decrypt", Resource: !If [NewKey, !GetAtt Key.Arn, !Ref KeptKey]}
              - {Effect: Allow, Action: ["logs:CreateLogStream", "logs:PutLogEvents"], Resource: !GetAtt Logs.Arn}
              - {Effect: Allow, Action: "ecr:GetAuthorizationToken", Resource: "*"}
              - Effect: Allow
                Action:
                  - ecr:BatchCheckLayerAvailability
                  - ecr:BatchGetImage
                  - ecr:CompleteLayerUpload
                  - ecr:InitiateLayerUpload
                  - ecr:PutImage
                  - ecr:UploadLayerPart
                Resource: !GetAtt Repository.Arn
  Logs:
    Type: AWS::Logs::LogGroup
    Metadata:
      checkov:
        skip:
          - {id: CKV_AWS_158, comment: It holds the output of pip and the IDs of instances. Workers log to the bucket.}
    Properties: {RetentionInDays: 14}

  # What an instance may do: pull the image, read the data, and write sweep folders.
  WorkerRole:
    Type: AWS::IAM::Role
    Properties:
      PermissionsBoundary: !If [Bounded, !Ref PermissionsBoundary, !Ref "AWS::NoValue"]
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement: [{Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: "sts:AssumeRole"}]
      Policies:
        - PolicyName: work
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - {Effect: Allow, Action: "s3:ListBucket", Resource: !GetAtt Bucket.Arn}
              - {Effect: Allow, Action: "s3:GetObject", Resource: !Sub "${Bucket.Arn}/spotsweep-cache/*"}
              - Effect: Allow
                Action: ["s3:GetObject", "s3:PutObject", "s3:AbortMultipartUpload"]
                Resource: !Sub ${Bucket.Arn}/sweeps/*
              - Effect: Allow
                Action: s3:DeleteObject
                Resource: [!Sub "${Bucket.Arn}/sweeps/*/checkpoints/*", !Sub "${Bucket.Arn}/sweeps/*/logits/*"]
              - Effect: Deny  # The controllers launch what these say, and count the money by them.
                Action: ["s3:PutObject", "s3:DeleteObject"]
                Resource:
                  - !Sub ${Bucket.Arn}/sweeps/*/launches/*/answered.json
                  - !Sub ${Bucket.Arn}/sweeps/*/launches/*/attached.json
                  - !Sub ${Bucket.Arn}/sweeps/*/launches/*/end.json
                  - !Sub ${Bucket.Arn}/sweeps/*/launches/*/instance.json
                  - !Sub ${Bucket.Arn}/sweeps/*/launches/*/order.json
                  - !Sub ${Bucket.Arn}/sweeps/*/launches/*/released.json
                  - !Sub ${Bucket.Arn}/sweeps/*/launches/*/stopped.json
                  - !Sub ${Bucket.Arn}/sweeps/*/launches/*/volume.json
                  - !Sub ${Bucket.Arn}/sweeps/*/supervisors/*
              - {Effect: Allow, Action: ["kms:Decrypt", "kms:GenerateDataKey"], Resource: !If [NewKey, !GetAtt Key.Arn, !Ref KeptKey]}
              - {Effect: Allow, Action: "ecr:GetAuthorizationToken", Resource: "*"}
              - Effect: Allow
                Action: ["ecr:BatchCheckLayerAvailability", "ecr:BatchGetImage", "ecr:GetDownloadUrlForLayer"]
                Resource: !GetAtt Repository.Arn
              - Effect: Allow
                Action: ssm:GetParameter
                Resource: !Sub arn:${AWS::Partition}:ssm:${AWS::Region}:${AWS::AccountId}:parameter/spotsweep/${AWS::StackName}/*
  WorkerProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: {Roles: [!Ref WorkerRole]}

  # What removes an instance or a volume at its deadline when nothing else has.
  SchedulerRole:
    Type: AWS::IAM::Role
    Properties:
      PermissionsBoundary: !If [Bounded, !Ref PermissionsBoundary, !Ref "AWS::NoValue"]
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: {Service: scheduler.amazonaws.com}
            Action: sts:AssumeRole
            Condition: {StringEquals: {"aws:SourceAccount": !Ref "AWS::AccountId"}}
      Policies:
        - PolicyName: remove
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: ["ec2:TerminateInstances", "ec2:DeleteVolume"]
                Resource: !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:*
                Condition: {StringEquals: {"aws:ResourceTag/spotsweep:stack": !Ref "AWS::StackName"}}
              - Effect: Allow
                Action: lambda:InvokeFunction
                Resource: !Sub arn:${AWS::Partition}:lambda:${AWS::Region}:${AWS::AccountId}:function:${AWS::StackName}-supervisor

  # What supervises a sweep while the user's computer does not. Only a running sweep's schedule invokes it.
  Supervisor:
    Type: AWS::Lambda::Function
    Metadata:
      checkov:
        skip:
          - {id: CKV_AWS_115, comment: A new account may reserve no concurrency. Invocations can safely overlap.}
          - {id: CKV_AWS_116, comment: The next invocation does what a failed one left undone.}
          - {id: CKV_AWS_117, comment: In a VPC it would need paid endpoints for the APIs that it calls.}
          - {id: CKV_AWS_173, comment: The only variable is the name of the bucket.}
    Properties:
      FunctionName: !Sub ${AWS::StackName}-supervisor
      Role: !GetAtt SupervisorRole.Arn
      Runtime: python3.13
      Handler: index.handler
      MemorySize: 512
      Timeout: 180
      LoggingConfig: {LogGroup: !Ref Logs}
      Environment: {Variables: {BUCKET: !Ref Bucket}}
      Code:
        ZipFile: |
          """Runs the version of spotsweep that the sweep's run has put in the bucket."""
          import io, json, os, subprocess, sys, tempfile, zipfile
          import boto3

          folders = {}

          def unpacked(key):
              if key not in folders:
                  data = boto3.client("s3").get_object(Bucket=os.environ["BUCKET"], Key=key)["Body"].read()
                  folder = tempfile.mkdtemp()
                  zipfile.ZipFile(io.BytesIO(data)).extractall(folder)
                  folders[key] = folder
              return folders[key]

          def handler(event, context):
              variables = os.environ | {"PYTHONPATH": ":".join(map(unpacked, event["packages"]))}
              command = [sys.executable, "-u", "-m", "spotsweep_worker.function", json.dumps(event)]
              if code := subprocess.call(command, env=variables):
                  raise RuntimeError(f"The supervisor exited with {code}.")
  SupervisorInvocations:
    Type: AWS::Lambda::EventInvokeConfig
    Properties: {FunctionName: !Ref Supervisor, Qualifier: $LATEST, MaximumRetryAttempts: 0, MaximumEventAgeInSeconds: 60}
  SupervisorRole:
    Type: AWS::IAM::Role
    Properties:
      PermissionsBoundary: !If [Bounded, !Ref PermissionsBoundary, !Ref "AWS::NoValue"]
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement: [{Effect: Allow, Principal: {Service: lambda.amazonaws.com}, Action: "sts:AssumeRole"}]
      Policies:
        - PolicyName: supervise
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action:
                  - ec2:DescribeInstances
                  - ec2:DescribeInstanceStatus
                  - ec2:DescribeInstanceTypeOfferings
                  - ec2:DescribeSpotPriceHistory
                  - ec2:DescribeSubnets
                  - ec2:DescribeVolumes
                Resource: "*"
              - Effect: Allow
                Action: ["ec2:RunInstances", "ec2:CreateVolume"]
                Resource:
                  - !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:instance/*
                  - !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:volume/*
                Condition: {StringEquals: {"aws:RequestTag/spotsweep:stack": !Ref "AWS::StackName"}}
              - Effect: Allow
                Action: ec2:RunInstances
                Resource:
                  - !Sub arn:${AWS::Partition}:ec2:${AWS::Region}::image/*
                  - !Sub arn:${AWS::Partition}:ec2:${AWS::Region}::snapshot/*
                  - !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:*:subnet/*
                  - !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:network-interface/*
                  - !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:spot-instances-request/*
                  - !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:security-group/${WorkerGroup.GroupId}
              - Effect: Allow
                Action: ec2:CreateTags
                Resource: !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:*
                Condition: {StringEquals: {"ec2:CreateAction": [RunInstances, CreateVolume]}}
              - Effect: Allow
                Action: ["ec2:AttachVolume", "ec2:CreateTags", "ec2:DeleteVolume", "ec2:GetConsoleOutput", "ec2:TerminateInstances"]
                Resource: !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:*
                Condition: {StringEquals: {"aws:ResourceTag/spotsweep:stack": !Ref "AWS::StackName"}}
              - Effect: Allow
                Action: ["scheduler:CreateSchedule", "scheduler:UpdateSchedule"]
                Resource:
                  - !Sub arn:${AWS::Partition}:scheduler:${AWS::Region}:${AWS::AccountId}:schedule/default/${AWS::StackName}.i-*
                  - !Sub arn:${AWS::Partition}:scheduler:${AWS::Region}:${AWS::AccountId}:schedule/default/${AWS::StackName}.vol-*
              - Effect: Allow
                Action: scheduler:DeleteSchedule
                Resource: !Sub arn:${AWS::Partition}:scheduler:${AWS::Region}:${AWS::AccountId}:schedule/default/${AWS::StackName}.*
              - {Effect: Allow, Action: "iam:PassRole", Resource: [!GetAtt WorkerRole.Arn, !GetAtt SchedulerRole.Arn]}
              - Effect: Allow
                Action: ssm:DeleteParameter
                Resource: !Sub arn:${AWS::Partition}:ssm:${AWS::Region}:${AWS::AccountId}:parameter/spotsweep/${AWS::StackName}/*
              - {Effect: Allow, Action: "s3:ListBucket", Resource: !GetAtt Bucket.Arn}
              - Effect: Allow
                Action: s3:GetObject
                Resource: [!Sub "${Bucket.Arn}/sweeps/*", !Sub "${Bucket.Arn}/spotsweep-cache/function/*"]
              - Effect: Allow
                Action: s3:PutObject
                Resource:
                  - !Sub ${Bucket.Arn}/sweeps/*/ended/*
                  - !Sub ${Bucket.Arn}/sweeps/*/launches/*
                  - !Sub ${Bucket.Arn}/sweeps/*/summary.json
                  - !Sub ${Bucket.Arn}/sweeps/*/supervisors/*
              - {Effect: Allow, Action: ["kms:Decrypt", "kms:GenerateDataKey"], Resource: !If [NewKey, !GetAtt Key.Arn, !Ref KeptKey]}
              - {Effect: Allow, Action: ["logs:CreateLogStream", "logs:PutLogEvents"], Resource: !GetAtt Logs.Arn}

  # What `spotsweep run`, `check`, `list`, `cancel` and `reap` need. Attach it to whoever runs sweeps.
  RunnerPolicy:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      Description: !Sub Run sweeps in the ${AWS::StackName} stack
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action:
              - ec2:DescribeImages
              - ec2:DescribeInstances
              - ec2:DescribeInstanceStatus
              - ec2:DescribeInstanceTypeOfferings
              - ec2:DescribeInstanceTypes
              - ec2:DescribeSpotPriceHistory
              - ec2:DescribeSubnets
              - ec2:DescribeVolumes
              - ecr:GetAuthorizationToken
              - freetier:GetAccountPlanState
              - pricing:GetProducts
              - scheduler:ListSchedules
              - servicequotas:GetServiceQuota
            Resource: "*"
          - {Effect: Allow, Action: "cloudformation:DescribeStacks", Resource: !Ref "AWS::StackId"}
          - Effect: Allow
            Action: ssm:GetParameter
            Resource: !Sub arn:${AWS::Partition}:ssm:${AWS::Region}::parameter/aws/service/*
          - Effect: Allow
            Action: ["ssm:PutParameter", "ssm:DeleteParameter"]
            Resource: !Sub arn:${AWS::Partition}:ssm:${AWS::Region}:${AWS::AccountId}:parameter/spotsweep/${AWS::StackName}/*
          - Effect: Allow
            Action: ["ec2:RunInstances", "ec2:CreateVolume"]
            Resource:
              - !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:instance/*
              - !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:volume/*
            Condition: {StringEquals: {"aws:RequestTag/spotsweep:stack": !Ref "AWS::StackName"}}
          - Effect: Allow
            Action: ec2:RunInstances
            Resource:
              - !Sub arn:${AWS::Partition}:ec2:${AWS::Region}::image/*
              - !Sub arn:${AWS::Partition}:ec2:${AWS::Region}::snapshot/*
              - !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:*:subnet/*
              - !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:network-interface/*
              - !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:spot-instances-request/*
              - !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:security-group/${WorkerGroup.GroupId}
          - Effect: Allow
            Action: ec2:CreateTags
            Resource: !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:*
            Condition: {StringEquals: {"ec2:CreateAction": [RunInstances, CreateVolume]}}
          - Effect: Allow
            Action: ["ec2:AttachVolume", "ec2:CreateTags", "ec2:DeleteVolume", "ec2:GetConsoleOutput", "ec2:TerminateInstances"]
            Resource: !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:*
            Condition: {StringEquals: {"aws:ResourceTag/spotsweep:stack": !Ref "AWS::StackName"}}
          - Effect: Allow
            Action: ["scheduler:CreateSchedule", "scheduler:UpdateSchedule", "scheduler:DeleteSchedule"]
            Resource: !Sub arn:${AWS::Partition}:scheduler:${AWS::Region}:${AWS::AccountId}:schedule/default/${AWS::StackName}.*
          - {Effect: Allow, Action: "iam:PassRole", Resource: [!GetAtt WorkerRole.Arn, !GetAtt SchedulerRole.Arn]}
          - Effect: Allow
            Action: iam:CreateServiceLinkedRole
            Resource: !Sub arn:${AWS::Partition}:iam::${AWS::AccountId}:role/aws-service-role/spot.amazonaws.com/*
            Condition: {StringEquals: {"iam:AWSServiceName": spot.amazonaws.com}}
          - Effect: Allow
            Action: ["s3:ListBucket", "s3:GetObject", "s3:PutObject", "s3:DeleteObject", "s3:AbortMultipartUpload"]
            Resource: [!GetAtt Bucket.Arn, !Sub "${Bucket.Arn}/*"]
          - Effect: Allow
            Action: ["s3:ListBucket", "s3:GetObject"]
            Resource: !If
              - HasDataBucket
              - [!Sub "arn:${AWS::Partition}:s3:::${DataBucket}", !Sub "arn:${AWS::Partition}:s3:::${DataBucket}/*"]
              - [!GetAtt Bucket.Arn]
          - {Effect: Allow, Action: ["kms:Decrypt", "kms:Encrypt", "kms:GenerateDataKey"], Resource: !If [NewKey, !GetAtt Key.Arn, !Ref KeptKey]}
          - Effect: Allow
            Action:
              - ecr:BatchCheckLayerAvailability
              - ecr:BatchGetImage
              - ecr:CompleteLayerUpload
              - ecr:DescribeImages
              - ecr:GetDownloadUrlForLayer
              - ecr:InitiateLayerUpload
              - ecr:PutImage
              - ecr:UploadLayerPart
            Resource: !GetAtt Repository.Arn
          - Effect: Allow
            Action: ["codebuild:BatchGetBuilds", "codebuild:ListBuildsForProject", "codebuild:StartBuild"]
            Resource: !Sub arn:${AWS::Partition}:codebuild:${AWS::Region}:${AWS::AccountId}:project/${AWS::StackName}-builder
          - {Effect: Allow, Action: "logs:GetLogEvents", Resource: !GetAtt Logs.Arn}

  # GitHub Actions, without stored keys.
  OidcProvider:
    Type: AWS::IAM::OIDCProvider
    Condition: NewProvider
    DeletionPolicy: RetainExceptOnCreate  # An account has only one, so others may have come to rely on it.
    UpdateReplacePolicy: Retain
    Properties: {Url: "https://token.actions.githubusercontent.com", ClientIdList: [sts.amazonaws.com]}
  RunRole:
    Type: AWS::IAM::Role
    Condition: CiRuns
    Properties:
      PermissionsBoundary: !If [Bounded, !Ref PermissionsBoundary, !Ref "AWS::NoValue"]
      MaxSessionDuration: 21600  # As long as a GitHub job can run.
      ManagedPolicyArns: [!Ref RunnerPolicy]
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: {Federated: !If [NewProvider, !Ref OidcProvider, !Ref OidcProviderArn]}
            Action: sts:AssumeRoleWithWebIdentity
            Condition:
              StringEquals:
                token.actions.githubusercontent.com:aud: sts.amazonaws.com
                token.actions.githubusercontent.com:sub: !Ref RunSubject
  # It starts builds, but no instance. It cannot change IAM, or it could make itself an administrator:
  # an update that touches a role, a policy or the network must be deployed by one.
  DeployRole:
    Type: AWS::IAM::Role
    Condition: CiDeploys
    Properties:
      PermissionsBoundary: !If [Bounded, !Ref PermissionsBoundary, !Ref "AWS::NoValue"]
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: {Federated: !If [NewProvider, !Ref OidcProvider, !Ref OidcProviderArn]}
            Action: sts:AssumeRoleWithWebIdentity
            Condition:
              StringEquals:
                token.actions.githubusercontent.com:aud: sts.amazonaws.com
                token.actions.githubusercontent.com:sub: !Ref DeploySubject
      Policies:
        - PolicyName: deploy
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action:
                  - cloudformation:ContinueUpdateRollback
                  - cloudformation:CreateChangeSet
                  - cloudformation:DeleteChangeSet
                  - cloudformation:DescribeChangeSet
                  - cloudformation:DescribeStackEvents
                  - cloudformation:DescribeStacks
                  - cloudformation:UpdateStack
                Resource: !Ref AWS::StackId
              - Effect: Allow
                Action: ["ec2:Describe*", "ecr:GetAuthorizationToken", "logs:DescribeLogGroups", "pricing:GetProducts"]
                Resource: "*"
              - Effect: Allow
                Action: iam:GetRole
                Resource: !Sub arn:${AWS::Partition}:iam::${AWS::AccountId}:role/*  # The outputs read each role, this one too.
              - {Effect: Allow, Action: "iam:GetInstanceProfile", Resource: !GetAtt WorkerProfile.Arn}
              - Effect: Allow
                Action: ["s3:Get*", "s3:ListBucket", "s3:PutBucketTagging", "s3:PutLifecycleConfiguration"]
                Resource: !GetAtt Bucket.Arn
              - Effect: Allow
                Action: ["s3:GetObject", "s3:PutObject"]
                Resource: [!Sub "${Bucket.Arn}/schedules/*", !Sub "${Bucket.Arn}/spotsweep-cache/builds/*"]
              - Effect: Allow
                Action: ["codebuild:BatchGetBuilds", "codebuild:ListBuildsForProject", "codebuild:StartBuild"]
                Resource: !Sub arn:${AWS::Partition}:codebuild:${AWS::Region}:${AWS::AccountId}:project/${AWS::StackName}-builder
              - Effect: Deny
                Action: codebuild:StartBuild
                Resource: "*"
                Condition:
                  "Null": {"codebuild:environment.computeType": "false"}
                  StringNotEquals: {"codebuild:environment.computeType": BUILD_GENERAL1_MEDIUM}
              - {Effect: Allow, Action: "logs:GetLogEvents", Resource: !GetAtt Logs.Arn}
              - {Effect: Allow, Action: ["kms:Decrypt", "kms:DescribeKey", "kms:GenerateDataKey"], Resource: !If [NewKey, !GetAtt Key.Arn, !Ref KeptKey]}
              - Effect: Allow
                Action:
                  - ecr:BatchCheckLayerAvailability
                  - ecr:BatchGetImage
                  - ecr:CompleteLayerUpload
                  - ecr:Describe*
                  - ecr:Get*
                  - ecr:InitiateLayerUpload
                  - ecr:ListTagsForResource
                  - ecr:PutImage
                  - ecr:PutImageScanningConfiguration
                  - ecr:PutLifecyclePolicy
                  - ecr:UploadLayerPart
                Resource: !GetAtt Repository.Arn

Outputs:
  Revision: {Value: "3"}  # Raise it, here and in stack.py, when the code needs something new from the stack.
  Bucket: {Value: !Ref Bucket}
  Key: {Value: !If [NewKey, !GetAtt Key.Arn, !Ref KeptKey]}
  Repository: {Value: !GetAtt Repository.RepositoryUri}
  Subnets:
    Value: !Join
      - ""
      - - !If [NewVpc, !Sub "${SubnetA},${SubnetB},${SubnetC}", !Ref SubnetIds]
        - !If [HasZoneD, !Sub ",${SubnetD}", ""]
        - !If [HasZoneE, !Sub ",${SubnetE}", ""]
        - !If [HasZoneF, !Sub ",${SubnetF}", ""]
  WorkerGroup: {Value: !GetAtt WorkerGroup.GroupId}
  WorkerProfile: {Value: !GetAtt WorkerProfile.Arn}
  SchedulerRole: {Value: !GetAtt SchedulerRole.Arn}
  Builder: {Value: !Sub "${AWS::StackName}-builder"}
  Supervisor: {Value: !Sub "arn:${AWS::Partition}:lambda:${AWS::Region}:${AWS::AccountId}:function:${AWS::StackName}-supervisor"}
  RunnerPolicy: {Value: !Ref RunnerPolicy}
  RunRole: {Condition: CiRuns, Value: !GetAtt RunRole.Arn}
  DeployRole: {Condition: CiDeploys, Value: !GetAtt DeployRole.Arn}
