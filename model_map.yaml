# Models known by name. Any other of a supported family works by its Hugging Face id or folder.
# Only hf_model_name is required; docs/models.md describes the fields.

smollm2_135m:
  hf_model_name: HuggingFaceTB/SmolLM2-135M-Instruct

smollm2_360m:
  hf_model_name: HuggingFaceTB/SmolLM2-360M-Instruct

smollm2_1.7b:
  hf_model_name: HuggingFaceTB/SmolLM2-1.7B-Instruct

llama2_7b: &llama2
  hf_model_name: meta-llama/Llama-2-7b-chat-hf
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
  draft: null
  max_tokens: 1024

mistral_7b:
  hf_model_name: mistralai/Mistral-7B-Instruct-v0.3

mixtral_8x7b:
  hf_model_name: mistralai/Mixtral-8x7B-Instruct-v0.1
  draft: yuhuili/EAGLE-mixtral-instruct-8x7B

gemma3_270m:
  hf_model_name: google/gemma-3-270m-it

gemma3_1b:
  hf_model_name: google/gemma-3-1b-it

gemma3_4b:
  hf_model_name: google/gemma-3-4b-it

gemma3_12b:
  hf_model_name: google/gemma-3-12b-it

gemma3_27b:
  hf_model_name: google/gemma-3-27b-it

gemma4_e2b:
  hf_model_name: google/gemma-4-E2B-it

gemma4_e4b:
  hf_model_name: google/gemma-4-E4B-it

gemma4_12b:
  hf_model_name: google/gemma-4-12B-it

gemma4_26b_a4b:
  hf_model_name: google/gemma-4-26B-A4B-it

gemma4_31b:
  hf_model_name: google/gemma-4-31B-it

gpt_oss_20b:
  hf_model_name: openai/gpt-oss-20b

gpt_oss_120b:
  hf_model_name: openai/gpt-oss-120b

qwen3_30b_a3b:
  hf_model_name: Qwen/Qwen3-30B-A3B-Instruct-2507

qwen3_coder_30b_a3b:
  hf_model_name: Qwen/Qwen3-Coder-30B-A3B-Instruct

qwen3.5_0.8b:
  hf_model_name: Qwen/Qwen3.5-0.8B

qwen3.5_2b:
  hf_model_name: Qwen/Qwen3.5-2B

qwen3.5_4b:
  hf_model_name: Qwen/Qwen3.5-4B

qwen3.5_9b:
  hf_model_name: Qwen/Qwen3.5-9B

qwen3.5_27b:
  hf_model_name: Qwen/Qwen3.5-27B

qwen3.5_35b_a3b:
  hf_model_name: Qwen/Qwen3.5-35B-A3B

qwen3.5_122b_a10b:
  hf_model_name: Qwen/Qwen3.5-122B-A10B

qwen3_next_80b:
  hf_model_name: Qwen/Qwen3-Next-80B-A3B-Instruct

qwen3_coder_next:
  hf_model_name: Qwen/Qwen3-Coder-Next

qwen1.5_moe:
  hf_model_name: Qwen/Qwen1.5-MoE-A2.7B-Chat

ministral_8b:
  hf_model_name: mistralai/Ministral-8B-Instruct-2410

ministral3_3b:
  hf_model_name: mistralai/Ministral-3-3B-Instruct-2512

ministral3_8b:
  hf_model_name: mistralai/Ministral-3-8B-Instruct-2512

ministral3_14b:
  hf_model_name: mistralai/Ministral-3-14B-Instruct-2512

mistral_small_24b:
  hf_model_name: mistralai/Mistral-Small-3.1-24B-Instruct-2503

devstral2_24b:
  hf_model_name: mistralai/Devstral-Small-2-24B-Instruct-2512

phi4_mini:
  hf_model_name: microsoft/Phi-4-mini-instruct
