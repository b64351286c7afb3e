# Models known by name. Any other of a supported family works by its Hugging Face id or folder.
# Only hf_model_name is required; docs/models.md describes the fields.

smollm2_135m:
  hf_model_name: HuggingFaceTB/SmolLM2-135M-Instruct
  billions: 0.135

smollm2_360m:
  hf_model_name: HuggingFaceTB/SmolLM2-360M-Instruct
  billions: 0.36

smollm2_1.7b:
  hf_model_name: HuggingFaceTB/SmolLM2-1.7B-Instruct
  billions: 1.7
  draft: smollm2_135m

smollm3_3b:
  hf_model_name: HuggingFaceTB/SmolLM3-3B
  billions: 3.1

granite3.3_2b:
  hf_model_name: ibm-granite/granite-3.3-2b-instruct
  billions: 2.5

llama2_7b: &llama2
  hf_model_name: meta-llama/Llama-2-7b-chat-hf
  billions: 6.7
  draft: yuhuili/EAGLE-llama2-chat-7B
  stop_token: 2
  max_tokens: 4096
  system_prompt: You are a helpful and honest assistant. Answer concisely, and say so when you do not know.
  chat_template: >-
    {%- set system = '<<SYS>>\n' + messages[0].content + '\n<</SYS>>\n\n' if messages[0].role == 'system' else '' -%}
    {%- for message in messages if message.role != 'system' -%}
      {%- if message.role == 'user' -%}
        {{- bos_token + '[INST] ' + ((system if loop.first else '') + message.content) | trim + ' [/INST]' -}}
      {%- else -%}
        {{- ' ' + message.content | trim + ' ' + eos_token -}}
      {%- endif -%}
    {%- endfor -%}

Trelis/Llama-2-7b-chat-hf-function-calling-v2:
  <<: *llama2
  hf_model_name: Trelis/Llama-2-7b-chat-hf-function-calling-v2
  draft: null

TinyPixel/small-llama2:
  <<: *llama2
  hf_model_name: TinyPixel/small-llama2
  billions: null
  draft: null
  max_tokens: 1024

mistral_7b:
  hf_model_name: mistralai/Mistral-7B-Instruct-v0.3
  billions: 7.2

mixtral_8x7b:
  hf_model_name: mistralai/Mixtral-8x7B-Instruct-v0.1
  billions: 46.7
  draft: yuhuili/EAGLE-mixtral-instruct-8x7B

gemma3_270m:
  hf_model_name: google/gemma-3-270m-it
  billions: 0.27

gemma3_1b:
  hf_model_name: google/gemma-3-1b-it
  billions: 1

gemma3_4b:
  hf_model_name: google/gemma-3-4b-it
  billions: 3.9

gemma3_12b:
  hf_model_name: google/gemma-3-12b-it
  billions: 11.8

gemma3_27b:
  hf_model_name: google/gemma-3-27b-it
  billions: 27

gemma4_e2b:
  hf_model_name: google/gemma-4-E2B-it
  billions: 4.6

gemma4_e4b:
  hf_model_name: google/gemma-4-E4B-it
  billions: 7.5

gemma4_12b:
  hf_model_name: google/gemma-4-12B-it
  billions: 12

gemma4_26b_a4b:
  hf_model_name: google/gemma-4-26B-A4B-it
  billions: 25

gemma4_31b:
  hf_model_name: google/gemma-4-31B-it
  billions: 31

gpt_oss_20b:
  hf_model_name: openai/gpt-oss-20b
  billions: 21

gpt_oss_120b:
  hf_model_name: openai/gpt-oss-120b
  billions: 117

qwen3_30b_a3b:
  hf_model_name: Qwen/Qwen3-30B-A3B-Instruct-2507
  billions: 30.5

qwen3_coder_30b_a3b:
  hf_model_name: Qwen/Qwen3-Coder-30B-A3B-Instruct
  billions: 30.5

qwen3.5_0.8b:
  hf_model_name: Qwen/Qwen3.5-0.8B
  billions: 0.75

qwen3.5_2b:
  hf_model_name: Qwen/Qwen3.5-2B
  draft: mtp
  billions: 1.9

qwen3.5_4b:
  hf_model_name: Qwen/Qwen3.5-4B
  draft: mtp
  billions: 4.2

qwen3.5_9b:
  hf_model_name: Qwen/Qwen3.5-9B
  draft: mtp
  billions: 9

qwen3.5_27b:
  hf_model_name: Qwen/Qwen3.5-27B
  draft: mtp
  billions: 27

qwen3.5_35b_a3b:
  hf_model_name: Qwen/Qwen3.5-35B-A3B
  billions: 35

qwen3.5_122b_a10b:
  hf_model_name: Qwen/Qwen3.5-122B-A10B
  billions: 122

qwen3_next_80b:
  hf_model_name: Qwen/Qwen3-Next-80B-A3B-Instruct
  billions: 80

qwen3_coder_next:
  hf_model_name: Qwen/Qwen3-Coder-Next
  billions: 80

qwen1.5_moe:
  hf_model_name: Qwen/Qwen1.5-MoE-A2.7B-Chat
  billions: 14.3

ministral_8b:
  hf_model_name: mistralai/Ministral-8B-Instruct-2410
  billions: 8

ministral3_3b:
  hf_model_name: mistralai/Ministral-3-3B-Instruct-2512
  billions: 3.4

ministral3_8b:
  hf_model_name: mistralai/Ministral-3-8B-Instruct-2512
  billions: 8.5

ministral3_14b:
  hf_model_name: mistralai/Ministral-3-14B-Instruct-2512
  billions: 13.5

mistral_small_24b:
  hf_model_name: mistralai/Mistral-Small-3.1-24B-Instruct-2503
  billions: 23.6

devstral2_24b:
  hf_model_name: mistralai/Devstral-Small-2-24B-Instruct-2512
  billions: 23.6

phi4_mini:
  hf_model_name: microsoft/Phi-4-mini-instruct
  billions: 3.8
