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
