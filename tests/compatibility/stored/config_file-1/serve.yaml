version: 1
model: org/model  # an alias
revision: 007
tp-size: 2
max_running_requests: 64
mem-fraction-static: 0.5
enable-cache-report: true
page-size:
lora-paths: [sql=./sql, chat=./chat]
preferred-sampling-params: {temperature: 0.7}
port: 8000
